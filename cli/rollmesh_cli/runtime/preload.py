"""What the fork server imports for the services.

Nothing here may start a thread, or change a library for the other services, as Megatron's shims do.
"""

# ruff: noqa: F401

# First: it looks through all loaded modules as it registers its operators.
import torch

# Any model needs most of what this one imports.
import transformers.models.llama.modeling_llama

import rollmesh_cli.main
import rollmesh_driver.service
import rollmesh_rollout.engines.torch.engine
import rollmesh_rollout.service
import rollmesh_trainer.backends.fsdp.backend
import rollmesh_trainer.service
