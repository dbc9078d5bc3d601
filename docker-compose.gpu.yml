# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
#
# Each of the two takes the first GPU that it is given. All rollout replicas share theirs.

services:
  trainer:
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${ROLLMESH_TRAINER_GPUS:-0}"]
              capabilities: [gpu]

  rollout:
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${ROLLMESH_ROLLOUT_GPUS:-0}"]
              capabilities: [gpu]
