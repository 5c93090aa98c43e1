"""What GGUF files are called: the parts of a split model, and the tag in `REPO:Q4_K_M`."""

import re
from collections.abc import Iterable
from pathlib import PurePath

from xllm.errors import CheckpointError

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
_NO_MODEL = re.compile(r"mmproj|imatrix\.gguf$")  # a vision tower, or a quantizer's statistics


def all_parts(name: str) -> list[str]:
    """The names of a model's files in order, from that of any."""
    part = _PART.search(name)
    if not part:
        return [name]
    count = part[2]
    return [_PART.sub(f"-{index + 1:05}-of-{count}", name) for index in range(max(int(count), 1))]


def tagged_files(repository: str, tag: str, names: Iterable[str]) -> list[str]:
    """The files of the model whose name ends in the tag, in any case."""
    models = {
        _PART.sub("", name).removesuffix(".gguf"): name
        for name in sorted(names)
        if name.endswith(".gguf") and not _NO_MODEL.search(PurePath(name).name)
    }
    if not models:
        raise CheckpointError(f"{repository} has no GGUF file")

    ending = re.compile(rf"(^|[-._/]){re.escape(tag.removesuffix('.gguf'))}$", re.IGNORECASE)
    matches = [model for model in models if ending.search(model)]
    shortest = min(matches, key=len, default="")
    prefix = ending.sub("", shortest)
    # `X-Q4_K_M` is meant rather than `X-UD-Q4_K_M`, but `X-1B` no more than `X-14B`.
    if matches and all(model.startswith(f"{prefix}-") for model in matches if model != shortest):
        return all_parts(models[shortest])

    problem = "several GGUF files" if matches else "no GGUF file"
    listing = ", ".join(f"{model}.gguf" for model in matches or models)
    raise CheckpointError(
        f"{repository} has {problem} for {tag!r}; give the end of one of these names: {listing}"
    )
