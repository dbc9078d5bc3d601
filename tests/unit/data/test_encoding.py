"""Text files are read in the encoding that they were saved in, or refused."""

import pytest

from rollmesh.config.sections.data import Selection
from rollmesh.data.example import ColumnSpec
from rollmesh.data.readers.resolve import Location
from rollmesh.errors import InputError


def read(path):
    location = Location(path.parent, path.name, Selection())
    return list(location.examples(ColumnSpec(("prompt",), ("label",), "tools")))


def pairs(path, content):
    path.write_bytes(content)
    return [(example.prompt, example.label) for example in read(path)]


WESTERN = [
    *("caf\u00e9", "M\u00fcller", "na\u00efve", "\u20ac5", "\u00a33", "\u201cHi\u201d", "\u00bd"),
    *("It\u2019s", "5 \u2013 3", "\u00e0", "S\u00e3o Paulo", "\u00bfQu\u00e9?", "20\u00b0C"),
    *(
        "What is 10 \u00f7 2?",
        "A pen costs \u00a33 \u2013 how much do 4 cost?",
        "\u0153uvre",
        "Gr\u00f6\u00dfe",
        "\u00b5m",
        "\u00c9l\u00e8ve",
        "a\u2014b\u2014c",
        "He paused\u2014and left",
    ),
]
ODD = [
    "\x1b[2J\u00e9",
    "~{ab~}",
    '<meta charset="windows-1252">\u00e9',
    "BM \u00e9",
    "\u4e0a" * 999,
]


@pytest.mark.parametrize(
    ("encoding", "prompts"),
    [
        ("cp1252", WESTERN),
        *((name, WESTERN + ODD) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32")),
    ],
)
def test_a_short_csv_is_read_in_the_encoding_that_it_was_saved_in(tmp_path, encoding, prompts):
    for prompt in prompts:
        for text in (f"prompt,label\r\n{prompt},1\r\n", f"label,prompt\n1,{prompt}"):
            assert pairs(tmp_path / "a.csv", text.encode(encoding)) == [(prompt, "1")]


@pytest.mark.parametrize(
    ("encoding", "prompt"),
    [
        ("cp1250", "Jaké je hlavní město České republiky?"),
        ("cp1250", "Ile to kosztuje zł"),
        ("cp1251", "Столица России?"),
        ("cp1253", "Πρωτεύουσα της Ελλάδας"),
        ("cp1254", "Türkiye'nin başkenti neresidir?"),
        ("mac_roman", "Quelle était la première préfecture créée ?"),
        ("cp932", "日本の首都は?"),
        ("gbk", "中国的首都是哪里"),
        ("cp949", "한국의 수도는?"),
    ],
)
def test_another_code_page_is_refused_and_not_misread(tmp_path, encoding, prompt):
    english = "What is the capital of France?,Paris\n" * 50
    with pytest.raises(InputError, match="line 52: not UTF-8 text; save"):
        pairs(tmp_path / "a.csv", f"prompt,label\n{english}{prompt},1\n{english}".encode(encoding))


def test_utf_8_is_not_misread_for_a_line_in_windows_1252(tmp_path):
    good, bad = "Où est le café ?,1\n".encode(), "Où est le café ?,1\n".encode("cp1252")
    for rows, line in ((good + bad * 9, 3), (bad * 9 + good, 2)):
        with pytest.raises(InputError, match=f"line {line}: not UTF-8"):
            pairs(tmp_path / "a.csv", b"prompt,label\n" + rows)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16", "utf-32"])
def test_the_only_accent_of_a_file_may_come_late(tmp_path, encoding):
    start = "prompt,label\n" + "a" * (2**20 - 20) + ",1\ncaf"
    assert pairs(tmp_path / "a.csv", f"{start}\u00e9,2\n".encode(encoding))[1] == ("caf\u00e9", "2")
