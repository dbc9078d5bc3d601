"""Applies docs/guides/extending.md to a copy of the source, and tests that copy."""

import os
import shutil
import sys

from tests.docs.pages import code_blocks, file_name
from tests.support.tools import ROOT, run

COPIED = ("benchmarks", "cli", "docs", "rollmesh", "services", "tests")


def apply_diff(file, diff):
    lines = diff.splitlines(keepends=True)[1:]
    old, new = ("".join(line[1:] for line in lines if line[0] in kept) for kept in (" -", " +"))
    source = file.read_text()
    assert source.count(old) == 1, f"{file.name} must have this once:\n{old}"
    file.write_text(source.replace(old, new))


def test_every_example_works(tmp_path):
    for folder in COPIED:
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for language, code in code_blocks(ROOT / "docs/guides/extending.md"):
        if language == "python":
            (tmp_path / file_name(code)).write_text(code)
        elif language == "diff":
            apply_diff(tmp_path / file_name(code), code)
        elif language == "sh":
            run("bash", "-ec", code, cwd=tmp_path)
        else:
            assert language == "toml", "extended_source.py uses these"

    packages = [tmp_path, tmp_path / "cli", *tmp_path.glob("services/*")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, packages))}
    run(sys.executable, "-m", "pytest", "tests/docs/extended_source.py", cwd=tmp_path, env=env)
