"""How much of an evaluation is also trained on."""

import os
from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.typing import NDArray

from rollmesh.data.store import RowStore
from rollmesh.errors import InputError


def count_trained_prompts(name: str, evaluation: RowStore, training: RowStore) -> int:
    """The evaluation's prompts that training has too. Raises if it is of the training rows."""
    prompts, trained = np.asarray(evaluation.prompt_hashes), np.asarray(training.prompt_hashes)
    is_evaluated = np.isin(trained, prompts)
    shared, counts = np.unique(trained[is_evaluated], return_counts=True)
    is_trained = np.isin(prompts, shared)

    places = dict(_places(evaluation, is_trained))
    for place, _ in _places(training, is_evaluated):
        if place in places:
            raise _refusal(name, f"both read {evaluation[places[place]].place}")

    # Where many rows have one prompt, as an agent's may, the task is in their other columns.
    is_copy = np.isin(prompts, shared[counts == 1]) | np.isin(
        evaluation.row_hashes, np.asarray(training.row_hashes)[is_evaluated]
    )
    if is_copy.mean() > 0.5 and (is_trained.all() or is_evaluated.all()):
        first = int(is_copy.argmax())
        original = training[int((trained == prompts[first]).argmax())]
        raise _refusal(
            name,
            f"{is_copy.sum()} of its {len(prompts)} rows are in both, "
            f"such as {evaluation[first].place} and {original.place}",
        )
    return int(is_trained.sum())


def _places(rows: RowStore, chosen: NDArray[np.bool_]) -> Iterator[tuple[object, int]]:
    """Where each chosen row lies, by whatever path its file was named, and the row's index."""
    real_path = cache(os.path.realpath)
    for index in map(int, np.flatnonzero(chosen)):
        origin, position = rows.place(index)
        yield (real_path(origin.file), origin.split, position), index


def _refusal(name: str, cause: str) -> InputError:
    return InputError(
        f"the evaluation {name} would score the training rows: {cause}. Give eval.{name} a path "
        'or a split that is held out, or slice one set: "PATH@[:-200]" to train on, and '
        '"PATH@[-200:]" to evaluate. `rollmesh eval` trains nothing, and takes any rows'
    )
