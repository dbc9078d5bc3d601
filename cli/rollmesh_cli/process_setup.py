"""What a process decides before it imports its heavy libraries."""

import importlib.machinery
import os
import sys

from rollmesh.errors import InputError


def keep_torch_out() -> None:
    """For a process that needs only a tokenizer.

    transformers imports torch whenever it is installed, which takes seconds and hundreds of MB.
    """
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    # Python reads None as "this module cannot be imported".
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def require_torch() -> None:
    if importlib.machinery.PathFinder.find_spec("torch") is None:
        raise InputError("training needs torch: install rollmesh with its extra, rollmesh[train]")
