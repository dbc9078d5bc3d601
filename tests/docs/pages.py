"""Reads the manual's Markdown."""

import re
from functools import cache

from markdown_it import MarkdownIt

from tests.support.tools import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
_FILE_NAME = re.compile(r"# ([\w./]+\.\w+)\n")


@cache
def _blocks(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def _inlines(page):
    return [token for block in _blocks(page) for token in block.children or ()]


def code_blocks(page):
    """Each fenced block, as its language and its text."""
    return [(block.info, block.content) for block in _blocks(page) if block.type == "fence"]


def code_spans(page):
    return [token.content for token in _inlines(page) if token.type == "code_inline"]


def file_name(code):
    """The file that a block is to be saved as, if its first line is a comment that names one."""
    match = _FILE_NAME.match(code)
    return match and match[1]


def links(page):
    """Each link or image, as its target and the token that its text starts with."""
    tokens = _inlines(page)
    return [
        (target, following)
        for token, following in zip(tokens, [*tokens[1:], None], strict=True)
        if (target := token.attrGet("href") or token.attrGet("src"))
    ]


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    blocks = _blocks(page)
    headings = (
        "".join(token.content for token in blocks[index + 1].children)
        for index, block in enumerate(blocks)
        if block.type == "heading_open"
    )
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
