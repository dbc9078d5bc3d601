version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
    - COMMENTS
  # The router forwards a caller's GenerateRequest unchanged, so both services, and both of
  # their generating RPCs, share their messages.
  ignore_only:
    RPC_REQUEST_RESPONSE_UNIQUE: &shared_messages
      - protos/rollmesh/v1/rollout.proto
      - protos/rollmesh/v1/router.proto
    RPC_REQUEST_STANDARD_NAME: *shared_messages
breaking:
  use:
    - FILE
