"""The engine's Triton kernels, as far as they go without a GPU."""

import os
import sys

import pytest

from tests.support.tools import ROOT, require, run


@pytest.mark.parametrize(("interprets", "word"), [("1", "equal:"), ("", "compiled:")])
def test_they_equal_torch_and_transformers_and_compile_for_an_h100(tmp_path, interprets, word):
    # torch's build for a CPU comes without Triton.
    found = list(ROOT.glob(".venv-sglang/lib/*/site-packages/triton"))
    require(found, "SGLang's Triton; run `make sglang`")
    for part in found[0].parent.glob("triton*"):
        (tmp_path / part.name).symlink_to(part)
    env = {
        "PYTHONPATH": str(tmp_path),
        "TRITON_HOME": str(tmp_path),
        "TRITON_INTERPRET": interprets,
    }
    output = run(
        sys.executable, "-m", "tests.support.cuda.triton_kernel", cwd=ROOT, env=os.environ | env
    )

    assert output.count(word) == (6 if interprets else 30)
