"""Sizes past which input is refused. docs/grpc.md lists them for users."""

MIB = 2**20

CHUNK_BYTES = MIB
MAX_REQUEST_BYTES = 64 * MIB
MAX_GROUP_BYTES = 1024 * MIB

MAX_GROUP_SIZE = 1024
MAX_NEW_TOKENS = 2**20
MAX_SUPPORT = 4096
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 256
MAX_JSON_DEPTH = 64
# Keeps a group's variance, and so its advantages, finite.
MAX_REWARD = 1e15
