"""Reads the Markdown tables that the benchmarks print."""

import re


def table(output, number=0):
    """Each row as a dict, from the heading of a column to its cell."""
    text = re.findall(r"^\| .*\n\|-.*\n(?:\| .*\n)*", output, re.M)[number]
    head, _, *rows = ([cell.strip() for cell in row.split("|")[1:-1]] for row in text.splitlines())
    return [dict(zip(head, row, strict=True)) for row in rows]
