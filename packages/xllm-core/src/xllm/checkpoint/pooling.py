"""How a checkpoint pools hidden states into one embedding, as sentence-transformers declares it."""

import json
from typing import Literal, NamedTuple

from xllm.checkpoint.hub import Location, read_json
from xllm.errors import CheckpointError, describe


class Pooling(NamedTuple):
    """Which hidden states make the embedding, and whether it gets unit length."""

    mode: Literal["last", "mean"] = "last"
    normalize: bool = True


def declared_pooling(location: Location) -> Pooling | None:
    listing = location.folder / "modules.json"
    if not listing.exists():
        return None

    try:
        modules = json.loads(listing.read_bytes())
        paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
        if "Pooling" not in paths:
            return None
        modes = _pooling_modes(location, f"{paths['Pooling']}/config.json")
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"cannot read the pooling that {listing} declares: {describe(error)}"
        ) from error

    if others := paths.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise CheckpointError(
            f"{listing} has a {min(others)} module; xllm runs only Pooling and Normalize"
        )
    if modes not in ({"lasttoken"}, {"mean_tokens"}, {"mean"}):
        raise CheckpointError(
            f"pooling by {' and '.join(sorted(modes))} is not supported; "
            "the last token and the mean are"
        )
    return Pooling("last" if modes == {"lasttoken"} else "mean", "Normalize" in paths)


def _pooling_modes(location: Location, file: str) -> set[str]:
    """Older files have a switch for each mode, and newer ones name it."""
    location.fetch([file])
    settings = read_json(location.folder / file)
    switched_on = {
        key.removeprefix("pooling_mode_")
        for key, on in settings.items()
        if key.startswith("pooling_mode_") and on
    }
    return switched_on or {str(settings["pooling_mode"])}
