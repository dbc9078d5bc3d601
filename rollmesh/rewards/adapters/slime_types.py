"""A stand-in for `slime.utils.types`, which reward files written for slime import."""

import importlib
import sys
from dataclasses import dataclass, field
from enum import Enum
from types import ModuleType
from typing import Any

_NAME = "slime.utils.types"


@dataclass
class Sample:
    class Status(Enum):
        PENDING = "pending"
        COMPLETED = "completed"
        TRUNCATED = "truncated"
        ABORTED = "aborted"
        FAILED = "failed"

    group_index: int | None = None
    index: int | None = None
    prompt: Any = ""
    tokens: list[int] = field(default_factory=list)
    response: str = ""
    response_length: int = 0
    label: Any = None
    reward: Any = None
    loss_mask: list[int] | None = None
    status: Status = Status.PENDING
    metadata: dict[str, Any] = field(default_factory=dict)


def provide_slime_types() -> ModuleType:
    """slime's own module where it is installed, and otherwise this one under its name."""
    try:
        return importlib.import_module(_NAME)
    except ImportError:
        package = sys.modules.setdefault("slime", ModuleType("slime"))
        utils = sys.modules.setdefault("slime.utils", ModuleType("slime.utils"))
        vars(package)["utils"] = utils
        vars(utils)["types"] = sys.modules[_NAME] = sys.modules[__name__]
        return sys.modules[_NAME]
