"""Errors whose message is meant for the user."""


class InputError(Exception):
    """A config, a file or a flag is wrong."""

    exit_status = 2


class RunError(Exception):
    """The run cannot go on."""

    exit_status = 1


class StuckThread(RunError):
    """A thread does not return. The process exits without it, and a restart may help."""


class StatusError(Exception):
    """An error that an RPC returns. `rollmesh.rpc.interceptor` maps each kind to a status code."""


class InvalidArgument(StatusError):
    """The request is wrong, whatever the service's state."""


class NotFound(StatusError):
    """The request names something that the service does not have."""


class FailedPrecondition(StatusError):
    """The request does not fit the service's state, and a retry will not help."""


class Aborted(StatusError):
    """The request conflicts with a change of state, so the caller must start again."""


class Unavailable(StatusError):
    """The service, or one that it needs, is down for now."""


class Overloaded(StatusError):
    """A quota is full (RESOURCE_EXHAUSTED). The same call may succeed later."""


class Internal(StatusError):
    """The service failed, through no fault of the request."""


def require_run_id(given: str, own: str) -> None:
    """Reject a call that names another run, as a leftover process of that run would."""
    if not given:
        raise InvalidArgument("run_id is required")
    if given != own:
        raise FailedPrecondition(f"run_id {given!r} names another run; this one is {own!r}")


def first_line(error: BaseException) -> str:
    """Describe a library's error in one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
