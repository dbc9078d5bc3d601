"""inputs.json: fingerprints of what a config only names, so that a resume sees an edit."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import xxhash
from pydantic import ValidationError

from rollmesh.config.resolve import RunConfig
from rollmesh.errors import InputError
from rollmesh.generation.settings import Frozen
from rollmesh.runs.checkpoint_metadata import checksums
from rollmesh.runs.code_snapshot import keep_code, kept_files
from rollmesh.runs.run_dir import RunDir
from rollmesh.runs.user_code import own_code
from rollmesh.utils.atomic_io import write_atomically

# What loading reads. A model's folder may also hold its card, or another trainer's state.
_MODEL_FILES = (
    *("*.safetensors", "pytorch_model*.bin", "*.index.json", "config.json"),
    *("generation_config.json", "chat_template.*", "additional_chat_templates/*"),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
)

# For each input, by its name in a message: the digest of each of its files.
Fingerprints = dict[str, dict[str, str]]


class _Stored(Frozen):
    fingerprints: Fingerprints = {}  # noqa: RUF012 - pydantic copies it
    # The folder in code/ that is in use.
    code: str = ""


@dataclass(frozen=True)
class Inputs:
    """They are known by content, so a project may be moved or copied."""

    fingerprints: Fingerprints
    sources: dict[Path, bytes]
    base_dir: Path

    @classmethod
    def of(
        cls, config: RunConfig, evaluations: Mapping[str, str], *, with_code: bool = True
    ) -> Self:
        """`evaluations` has the digest of each one's rows."""
        found = {f"the rows of eval.{name}": {"": rows} for name, rows in evaluations.items()}
        sources: dict[Path, bytes] = {}
        try:
            for key, table in (("model", config.model), ("teacher", config.teacher)):
                if table and table.source and os.path.isabs(table.source):
                    found[f"the files of {key}.name"] = _model_digests(Path(table.source))
            for place, files in own_code(config).items() if with_code else ():
                sources |= {file: file.read_bytes() for file in files}
                found[f"the code of {place}"] = {
                    os.path.relpath(file, files[0].parent): xxhash.xxh3_128_hexdigest(sources[file])
                    for file in files
                }
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
        return cls(found, sources, config.base_dir)

    def changes(self, folder: RunDir) -> str:
        """In words. An input that the folder has no fingerprint of counts as unchanged."""
        changes = []
        for name, before in _read(folder).fingerprints.items():
            now = self.fingerprints.get(name, before)
            if sorted(now.values()) != sorted(before.values()):
                files = ", ".join(sorted({file for file, _ in now.items() ^ before.items()})[:5])
                changes.append(f"{name} ({files})" if files else name)
        return " and ".join(changes)

    def require_unchanged(self, folder: RunDir) -> None:
        if changes := self.changes(folder):
            copy = kept_code(folder) if "the code of" in changes else None
            raise InputError(
                f"{changes} changed since this run began, and its curves would join two different "
                "jobs. Undo that"
                + (f" ({copy} has the code as it was)" if copy else "")
                + ", start again in another --run-dir, or resume with --accept-changes"
            )

    def keep(self, folder: RunDir, step: int) -> None:
        before, copy = _read(folder), kept_code(folder)
        kept = kept_files(copy) if copy else {}
        if {path: file.read_bytes() for path, file in kept.items()} != self.sources:
            copy = folder.code / f"step-{step}"
            keep_code(copy, self.sources, self.base_dir)
        # An evaluation that is left out now may come back.
        fingerprints = before.fingerprints | self.fingerprints
        now = _Stored(fingerprints=fingerprints, code=copy.name if copy else "")
        if now != before:
            write_atomically(folder.inputs, now.model_dump_json(indent=2).encode(), b"\n")


def kept_code(folder: RunDir) -> Path | None:
    name = _read(folder).code
    return folder.code / name if name else None


def _read(folder: RunDir) -> _Stored:
    try:
        return _Stored.model_validate_json(folder.inputs.read_bytes())
    except FileNotFoundError:
        return _Stored()
    except ValidationError:
        raise InputError(
            f"{folder.inputs} is damaged; remove it, and a resume takes model, code and "
            "evaluations as they are"
        ) from None


def _model_digests(folder: Path) -> dict[str, str]:
    files = {file for pattern in _MODEL_FILES for file in folder.glob(pattern) if file.is_file()}
    return checksums(folder, files)
