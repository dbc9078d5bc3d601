"""How a server fails. Apart from the HTTP client, which is slow to import."""


class ServerFailed(Exception):
    """The server is gone, or is in a state that we do not know."""


class Superseded(Exception):
    """A later version arrived during an update. The server is paused, with parts of two."""
