"""Follows docs/tutorial.md as a reader would, with a tiny random model in place of the download."""

import json
import os
import re
import sys
from pathlib import Path

from rollmesh.runs.jsonl import read_jsonl
from tests.deploy.test_install import INSTALL
from tests.docs.pages import code_blocks, file_name
from tests.support.tools import ROOT

MODEL = '"HuggingFaceTB/SmolLM2-135M-Instruct"'
(_, INSTALLATION), *STEPS = code_blocks(ROOT / "docs/tutorial.md")


def test_the_install_line_is_the_one_that_is_tested():
    assert [line for line in INSTALLATION.splitlines() if "pip" in line] == [INSTALL]


def test_every_file_and_command_works(job, tiny):
    job.env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), job.env["PATH"]])
    job.env["HF_HUB_OFFLINE"] = "1"
    folder, printed = job.folder, ""
    for language, code in STEPS:
        if language == "sh":
            script = f"cd '{folder}'\n{code}\necho; pwd"
            output = job.finish(job.spawn("-ec", f"exec 2>&1\n{script}", program=["bash"]))
            printed, folder = output, Path(output.splitlines()[-1])
        elif language == "text":
            # The page shows the real model's output, so only the layout can be the same.
            assert first_words(code) <= first_words(printed), printed
        else:
            tiny_model = json.dumps(str(tiny.folder("llama")))
            (folder / file_name(code)).write_text(code.replace(MODEL, tiny_model))

    run = folder / "run"
    steps = read_jsonl(run / "metrics.jsonl")
    assert [step["step"] for step in steps] == list(range(1, 25))
    assert all(step["reward"] is not None and not step["reward_errors"] for step in steps)
    assert [line["step"] for line in read_jsonl(run / "evals.jsonl")] == [0, 8, 16, 24]
    assert (run / "report.html").exists()


def first_words(output):
    return set(re.findall(r"^[a-z]+", output, re.M))
