"""Where a model's files are: a folder, or a snapshot from the Hugging Face hub."""

import glob
import json
from pathlib import Path
from typing import Any

from xllm.checkpoint.gguf.naming import tagged_files
from xllm.errors import CheckpointError, describe
from xllm.waits import Wait, waiting_for

_METADATA = ["*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt"]


def _special_float(fields: dict[str, Any]) -> Any:
    """Transformers writes infinity as `{"__float__": "Infinity"}`."""
    return float(str(fields["__float__"])) if fields.keys() == {"__float__"} else fields


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes(), object_hook=_special_float)
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {path}: {describe(error)}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object")
    return content


class Location:
    """A model's folder. Of a hub model only the small files are fetched at first.

    A GGUF file holds all that a folder would, and stands in its place. `REPO:TAG` is such a file
    on the hub, which is fetched whole. Without a network, the hub's cache serves.
    """

    def __init__(self, model: str, revision: str | None = None) -> None:
        path = Path(model).expanduser()
        self.local = bool(model) and path.exists()
        self.name = model.rstrip("/")
        """Without the path to a folder or a file."""
        self._repository, _, tag = self.name.partition(":")

        if self.local:
            self.name = path.resolve().name if path.is_dir() else path.name
            self.folder = path
        elif model.endswith(".gguf") and not tag:
            raise CheckpointError(f"there is no file {model}; for one on the hub, give REPO:TAG")
        else:
            with waiting_for("Asking the hub for the model's files") as wait:
                self.folder = self._download(_METADATA, revision, wait)
            if tag:
                files = tagged_files(self._repository, tag, self._listing())
                self.fetch(files)
                self.folder /= files[0]

    def fetch(self, names: list[str]) -> None:
        """Download those of these files that are not in the folder yet, from the same commit."""
        missing = [glob.escape(name) for name in names if not (self.folder / name).exists()]
        if missing and not self.local:
            with waiting_for("Downloading") as wait:
                self._download(missing, self.folder.name, wait)

    def _listing(self) -> list[str]:
        """The names of the repository's files or, if the hub does not answer, of those cached."""
        from huggingface_hub import list_repo_files

        try:
            return list_repo_files(self._repository, revision=self.folder.name)
        except Exception as error:
            if cached := list(self.folder.rglob("*.gguf")):
                return [path.relative_to(self.folder).as_posix() for path in cached]
            raise CheckpointError(
                f"cannot list the files of {self._repository}: {describe(error)}"
            ) from error

    def _download(self, files: list[str], revision: str | None, wait: Wait) -> Path:
        # These are slow to import, and a folder does not need them.
        from huggingface_hub import errors, snapshot_download

        # Patterns match in subfolders too, so those are left out unless a name is in one.
        nested = None if any("/" in name for name in files) else ["*/*"]
        model = self._repository
        try:
            folder = snapshot_download(
                model,
                revision=revision,
                allow_patterns=files,
                ignore_patterns=nested,
                tqdm_class=_bar_that_feeds(wait),
            )
        except errors.HFValidationError:
            raise CheckpointError(
                f"{model!r} is neither a folder nor a name on the Hugging Face hub"
            ) from None
        except errors.GatedRepoError:
            raise CheckpointError(
                f"{model} is gated: accept its terms on the hub, then run `hf auth login`"
            ) from None
        except errors.RevisionNotFoundError:
            raise CheckpointError(f"{model} has no revision {revision}") from None
        except errors.RepositoryNotFoundError:
            raise CheckpointError(
                f"{model} is not a folder, nor a model that the hub lets you see"
            ) from None
        except Exception as error:
            raise CheckpointError(
                f"{model} is not a folder, and could not be downloaded: {describe(error)}"
            ) from error
        return Path(folder)


def _bar_that_feeds(wait: Wait) -> Any:
    """The class of a progress bar that draws nothing, and tells `wait` of the bytes.

    The hub counts files, bytes received and bytes written. Either count of bytes may lag.
    """
    from huggingface_hub.utils.tqdm import tqdm

    byte_bars: list[Any] = []

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options["disable"] = True
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]
            if options.get("unit") == "B":
                byte_bars.append(self)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            wait.in_bytes = True
            wait.done = int(max((bar.n for bar in byte_bars), default=0))
            wait.total = int(min((bar.total or 0 for bar in byte_bars), default=0))

    return Bar
