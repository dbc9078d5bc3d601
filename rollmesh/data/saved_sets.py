"""Data sets of the `datasets` library: a folder that it saved, or a name on the hub."""

import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rollmesh.data.text import read_text
from rollmesh.errors import InputError, first_line
from rollmesh.jsontext import parse_json

TRAINING_SPLITS = ("train",)
EVALUATION_SPLITS = ("test", "validation")


def saved_files(folder: Path, split: str | None, usual_splits: tuple[str, ...]) -> list[Path]:
    """The Arrow files of a `save_to_disk` folder. Reading them does not need `datasets`."""
    try:
        if (index := folder / "dataset_dict.json").exists():
            splits = parse_json(read_text(index))["splits"]
            folder /= _choose_split(str(folder), splits, split, usual_splits)
        elif not (folder / "state.json").exists():
            names = sorted(path.name for path in folder.iterdir())
            raise InputError(
                f"{folder} is a folder that save_to_disk did not write; name files in it, or a "
                f"pattern such as *.parquet. It holds {', '.join(names[:12]) or 'nothing'}"
            )
        elif split is not None:
            raise InputError(f"{folder} is one saved table, so it has no split {split!r}")
        state = parse_json(read_text(folder / "state.json"))
        return [folder / file["filename"] for file in state["_data_files"]]
    except (ValueError, KeyError, TypeError, OSError) as error:
        raise InputError(f"{folder}: the saved data set is damaged: {first_line(error)}") from None


def hub_table(
    name: str, absent: Path, subset: str | None, split: str | None, usual_splits: tuple[str, ...]
) -> tuple[str, Any]:
    """The split's name, and its Arrow table, which is mapped from the library's cache."""
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"there is no file {absent}, and reading {name} from the hub needs the datasets "
            "library: pip install datasets"
        ) from None
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    try:
        splits = datasets.load_dataset(name, subset)
    except Exception as error:
        # The library's later lines list the configs that exist.
        cause = " ".join(str(error).partition("Example of usage")[0].split())[:400]
        hint = ". The key `subset` names a config" if "Config" in cause else ""
        raise InputError(
            f"there is no file {absent}, and {name} cannot be loaded from the hub: "
            f"{cause or type(error).__name__}{hint}"
        ) from error
    chosen = _choose_split(name, list(splits), split, usual_splits)
    return chosen, splits[chosen].data.table


def _choose_split(
    name: str, splits: Collection[str], split: str | None, usual_splits: tuple[str, ...]
) -> str:
    sole = tuple(splits) if len(splits) == 1 else ()
    for candidate in (split,) if split else usual_splits + sole:
        if candidate in splits:
            return candidate
    raise InputError(
        f"{name} has no split {split or usual_splits[0]!r}; "
        f"set `split` to one of {', '.join(map(repr, splits))}"
    )
