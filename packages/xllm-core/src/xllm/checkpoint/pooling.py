"""How a checkpoint turns hidden states into one embedding, as sentence-transformers' files declare it."""

import json
from typing import Literal, NamedTuple

from xllm.checkpoint.hub import Location
from xllm.errors import CheckpointError, describe


class Pooling(NamedTuple):
    mode: Literal["last", "mean"] = "last"
    normalize: bool = True


def declared_pooling(location: Location) -> Pooling | None:
    if not (listing := location.folder / "modules.json").exists():
        return None
    try:
        modules = {
            module["type"].rpartition(".")[2]: module["path"]
            for module in json.loads(listing.read_bytes())
        }
        if "Pooling" not in modules:
            return None
        location.fetch([name := f"{modules['Pooling']}/config.json"])
        settings = json.loads((location.folder / name).read_bytes())
        modes = {
            key.removeprefix("pooling_mode_")
            for key, on in settings.items()
            if key.startswith("pooling_mode_") and on
        }
        modes = modes or {str(settings["pooling_mode"])}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"cannot read the pooling that {listing} declares: {describe(error)}"
        ) from error
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise CheckpointError(
            f"{listing} has a {min(others)} module; xllm runs only Pooling and Normalize"
        )
    if modes not in ({"lasttoken"}, {"mean_tokens"}, {"mean"}):
        raise CheckpointError(
            f"pooling by {' and '.join(sorted(modes))} is not supported; the last token and the mean are"
        )
    return Pooling("last" if modes == {"lasttoken"} else "mean", "Normalize" in modules)
