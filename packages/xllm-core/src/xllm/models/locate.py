"""Where a model's files are: a folder, or a snapshot from the Hugging Face hub."""

from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from xllm.errors import CheckpointError, describe

METADATA = ["*.json", "*.jinja", "*.model", "merges.txt"]


def locate(model: str, files: list[str]) -> Path:
    """The model's folder. Of a hub model, `files` are fetched; without a network the cache serves."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        return path
    if path.is_file():
        raise CheckpointError(f"{model} is a file; give the folder with config.json and the safetensors weights")
    try:
        return Path(snapshot_download(model.rstrip("/"), allow_patterns=files, ignore_patterns=["*/*"]))
    except HFValidationError:
        raise CheckpointError(f"{model!r} is neither a folder nor a name on the Hugging Face hub") from None
    except GatedRepoError:
        raise CheckpointError(f"{model} is gated: accept its terms on the hub, then run `hf auth login`") from None
    except RepositoryNotFoundError:
        raise CheckpointError(f"{model} is not a folder, and the Hugging Face hub has no such model for you") from None
    except Exception as error:
        raise CheckpointError(f"{model} is not a folder, and could not be downloaded: {describe(error)}") from error
