"""From a checkpoint to a model. Architectures are written once, over the backend's ops."""

from xllm.errors import CheckpointError
from xllm.models.checkpoint import Checkpoint
from xllm.models.llama import Llama

ARCHITECTURES = {"llama": Llama}


def architecture(checkpoint: Checkpoint) -> type[Llama]:
    if checkpoint.model_type not in ARCHITECTURES:
        raise CheckpointError(
            f"{checkpoint.name} has model_type {checkpoint.model_type!r}; xllm runs: {', '.join(ARCHITECTURES)}"
        )
    return ARCHITECTURES[checkpoint.model_type]
