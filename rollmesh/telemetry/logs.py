"""Structured logs, in which one id follows a group through all services."""

import json
import logging
import math
from collections.abc import Collection
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from rollmesh.runs.dir_handle import resolve_fd_paths
from rollmesh.utils.redaction import redact_text
from rollmesh.v1.generation_pb2 import GenerateRequest

# Enough to tell groups apart, and too little to stand in for the capacity token.
_GROUP_ID_CHARACTERS = 12
_MAX_LOG_ID_CHARACTERS = 128

_group: ContextVar[str] = ContextVar("group", default="")


def group_id(capacity_token: str) -> str:
    """The id of a group in logs: the start of its capacity token."""
    return capacity_token[:_GROUP_ID_CHARACTERS]


def bind_group_id(capacity_token: str) -> None:
    """Tag all later log lines of this task, and of tasks that it starts, with the group's id."""
    _group.set(group_id(capacity_token))


def bind_request_id(request: GenerateRequest) -> None:
    """Like `bind_group_id`. A request without a capacity token is tagged with its `log_id`."""
    _group.set(group_id(request.capacity_token) or request.log_id[:_MAX_LOG_ID_CHARACTERS])


def fields(**values: object) -> dict[str, object]:
    """Structured fields for a log call's `extra`."""
    return {"fields": values}


class JsonFormatter(logging.Formatter):
    """Formats a log record as one line of ASCII JSON, with its secrets redacted."""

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
            "message": self._sanitize(record.getMessage()),
        }
        if group := _group.get():
            line["group"] = group
        for name, value in vars(record).get("fields", {}).items():
            line[name] = self._sanitize(value)
        if record.exc_info:
            line["exception"] = self._sanitize(self.formatException(record.exc_info))
        return self._encode(line)

    def _sanitize(self, value: object) -> object:
        if isinstance(value, str):
            return resolve_fd_paths(redact_text(value, self._secrets))
        return None if isinstance(value, float) and not math.isfinite(value) else value
