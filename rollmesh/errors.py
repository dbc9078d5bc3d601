"""Errors whose message is meant for the user."""


class InputError(Exception):
    """A config, a file or a flag is wrong."""

    exit_status = 2


class RunError(Exception):
    """The run cannot go on."""

    exit_status = 1


class Stuck(RunError):
    """A thread does not return. The process ends without it, and a fresh one may do better."""


class StatusError(Exception):
    """A call is turned down. `rollmesh.rpc.interceptor` maps each kind to its status code."""


class InvalidArgument(StatusError):
    pass


class NotFound(StatusError):
    pass


class FailedPrecondition(StatusError):
    pass


class Aborted(StatusError):
    pass


class Unavailable(StatusError):
    pass


class Overloaded(StatusError):
    """The same call may succeed later."""


class Internal(StatusError):
    pass


def require_run(given: str, own: str) -> None:
    """Turn away a call from a leftover process of another run."""
    if not given:
        raise InvalidArgument("run_id is required")
    if given != own:
        raise FailedPrecondition(f"run_id {given!r} names another run; this one is {own!r}")


def first_line(error: BaseException) -> str:
    """Describe a library's error in one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
