"""A model's files: a folder of the user's, or one commit of a model on the Hugging Face hub.

A source is an absolute folder, `NAME` or `NAME@REVISION`. transformers is only ever given a folder,
because it takes a hub that fails for one that lacks the file, and goes on without it.
"""

import json
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from rollmesh.config.resolve import RunConfig
from rollmesh.errors import InputError, first_line

_SETTINGS = (
    *("generation_config.json", "tokenizer_config.json", "chat_template.jinja"),
    *("special_tokens_map.json", "added_tokens.json"),
)
_MORE_TEMPLATES = "additional_chat_templates/"
# For a model without tokenizer.json.
_VOCABULARIES = (
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json"),
    *("tokenizer.model", "tiktoken.model", "spiece.model", "sentencepiece.bpe.model"),
)
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_PARALLEL_DOWNLOADS = 8


def model_folder(source: str, *, weights: bool = False, also: Iterable[str] = ()) -> str:
    """A folder with the model's config and tokenizer, and with whichever of `also` it has."""
    if os.path.isabs(source):
        return source
    with _explained("model", source):
        snapshot = _snapshot(source)
        snapshot.fetch_all(also)
        if weights:
            snapshot.fetch_weights()
    return str(snapshot.folder)


def pin_models(config: RunConfig, before: RunConfig | None = None) -> RunConfig:
    """The config with a commit in each hub source. A resumed run keeps those of `before`."""
    pinned = {}
    for table in ("model", "teacher"):
        now, earlier = dict(config)[table], dict(before)[table] if before else None
        if not (now and now.source) or os.path.isabs(now.source):
            continue
        source, choice = now.source, {"name", "revision"}
        is_same = earlier and earlier.model_dump(include=choice) == now.model_dump(include=choice)
        if earlier and is_same and not os.path.isabs(earlier.source):
            source = earlier.source
        with _explained(table, source):
            snapshot = _snapshot(source)
        pinned[table] = now.model_copy(update={"source": f"{snapshot.name}@{snapshot.commit}"})
    return config.model_copy(update=pinned)


class _Snapshot:
    """One commit's folder in the hub's cache. What is there already costs no call."""

    def __init__(self, source: str) -> None:
        self.name, _, revision = source.partition("@")
        # This finds the commit, in the cache if the hub is away, and stores its list of files.
        folder = hub.snapshot_download(
            self.name, revision=revision or None, allow_patterns="config.json", tqdm_class=_NoBar
        )
        self.folder = Path(folder)
        self.commit = self.folder.name
        self._listed: set[str] | None
        try:
            tree = hub.get_cached_repo_tree(self.name, revision=self.commit)
            self._listed = {file.path for file in tree}
        except errors.CachedRepoTreeNotFoundError:
            # Not every client leaves the list of files in the cache.
            self._listed = None
        templates = [name for name in self._listed or () if name.startswith(_MORE_TEMPLATES)]
        self.fetch_all(["config.json", *_SETTINGS, *templates])
        if not self._fetch("tokenizer.json"):
            self.fetch_all(_VOCABULARIES)

    def fetch_weights(self) -> None:
        for name in _WEIGHTS:
            index = self.folder / f"{name}.index.json"
            if not index.exists() and self._fetch(name):
                return
            if self._fetch(index.name):
                self.fetch_all(set(json.loads(index.read_bytes())["weight_map"].values()))
                return

    def fetch_all(self, names: Iterable[str]) -> None:
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            list(pool.map(self._fetch, names))

    def _fetch(self, name: str) -> bool:
        """Whether the commit has this file. It raises if that cannot be known."""
        if self._listed is not None and name not in self._listed:
            return False
        cached = hub.try_to_load_from_cache(self.name, name, revision=self.commit)
        if isinstance(cached, str):
            return True
        if self._listed is None and (cached is not None or hub.is_offline_mode()):
            return False
        try:
            hub.hf_hub_download(self.name, name, revision=self.commit)
        except Exception as error:
            if self._listed is None and isinstance(error, errors.RemoteEntryNotFoundError):
                return False
            raise _Unfetched(f"its {name} is not in the cache, and {_cause(error)}") from error
        return True


class _Unfetched(Exception):
    pass


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]


# A commit never changes, and a branch must mean one commit for as long as a process lives.
_snapshot = cache(_Snapshot)


@contextmanager
def _explained(table: str, source: str) -> Iterator[None]:
    name, _, revision = source.partition("@")
    try:
        yield
    except errors.RevisionNotFoundError as error:
        key = "model.revision" if table == "model" else f"{table}.name"
        raise InputError(f"{key}: {name} has no revision {revision!r}") from error
    except _Unfetched as error:
        raise InputError(f"{table}.name: cannot load {source}: {error}") from error
    except Exception as error:
        raise InputError(
            f"{table}.name: cannot load {source} from the hub, and it is no folder either: "
            f"{_cause(error)}"
        ) from error


def _cause(error: BaseException) -> str:
    """The library wraps the hub's answer in advice about the connection."""
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    return f"the download failed: {first_line(error)}"
