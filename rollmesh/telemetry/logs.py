"""Structured logs, in which one id follows a group through all services."""

import json
import logging
import math
from collections.abc import Collection
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from rollmesh.runs.dir_handle import with_names
from rollmesh.utils.redaction import redact_text
from rollmesh.v1.generation_pb2 import GenerateRequest

# Enough to tell groups apart, and too little to stand in for the capacity token.
_GROUP_ID_CHARACTERS = 12
_MAX_LOG_ID_CHARACTERS = 128

_group: ContextVar[str] = ContextVar("group", default="")


def group_id(capacity_token: str) -> str:
    return capacity_token[:_GROUP_ID_CHARACTERS]


def follow_group(capacity_token: str) -> None:
    """From here on, whatever this task and those that it starts log carries the group's id."""
    _group.set(group_id(capacity_token))


def follow_request(request: GenerateRequest) -> None:
    _group.set(group_id(request.capacity_token) or request.log_id[:_MAX_LOG_ID_CHARACTERS])


def fields(**values: object) -> dict[str, object]:
    """For a log call's `extra`."""
    return {"fields": values}


class JsonFormatter(logging.Formatter):
    """One object on one line of ASCII, whatever the message holds, and with no secret."""

    def __init__(self, service: str, secrets: Collection[str] = ()) -> None:
        super().__init__()
        self._secrets = secrets
        self._service = service
        self._encode = json.JSONEncoder(default=str).encode

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC)
        line: dict[str, Any] = {
            "time": moment.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "logger": record.name,
            "message": self._shown(record.getMessage()),
        }
        if group := _group.get():
            line["group"] = group
        for name, value in vars(record).get("fields", {}).items():
            line[name] = self._shown(value)
        if record.exc_info:
            line["exception"] = self._shown(self.formatException(record.exc_info))
        return self._encode(line)

    def _shown(self, value: object) -> object:
        if isinstance(value, str):
            return with_names(redact_text(value, self._secrets))
        return None if isinstance(value, float) and not math.isfinite(value) else value
