"""The server's settings. The command line makes its flags from them."""

import json
import re
from collections.abc import Iterable

from attrs import field, frozen

from xllm.checks import FLAG, TEXT, Check, integer, number
from xllm.config import setting
from xllm.errors import ConfigError

FOR_EACH_MODEL = {"model_id", "model_alias", "lazy_load"}
"""The settings in which a server's models may differ."""

_NOT_EMPTY = Check(
    "a string that is not empty", lambda value: isinstance(value, str) and bool(value.strip())
)
_NAMES = Check("names that are not empty", lambda names: all(map(_NOT_EMPTY.accepts, names)))
_ORIGINS = Check(
    "origins such as https://example.com, without a path, or *",
    lambda origins: all(re.fullmatch(r"\*|[\w+.-]+://[^/*]+", each) for each in origins),
)


def _origins(given: Iterable[str]) -> tuple[str, ...]:
    origins: list[str] = []
    for word in given:
        try:
            origins += map(str, json.loads(word)) if word.startswith("[") else word.split(",")
        except ValueError:
            origins.append(word)
    return tuple(origin.strip() for origin in origins)


def _keys(name: str, given: str | Iterable[str] | None) -> tuple[str, ...]:
    keys = (given,) if isinstance(given, str) else tuple(given or ())
    if not all(map(_NOT_EMPTY.accepts, keys)):
        raise ConfigError(f"{name} must be {_NOT_EMPTY.wanted}")  # and show none of the keys
    return keys


def _api_keys(given: str | Iterable[str] | None) -> tuple[str, ...]:
    return _keys("api_key", given)


def _admin_keys(given: str | Iterable[str] | None) -> tuple[str, ...]:
    return _keys("admin_key", given)


@frozen(kw_only=True)
class ServerConfig:
    """The settings of `xllm serve` that are not the engine's."""

    host: str = setting("127.0.0.1", _NOT_EMPTY, "address to listen on")
    port: int = setting(8000, integer(0, 65535), "port to listen on; 0 picks a free one")
    model_id: str | None = setting(
        None, TEXT, "name to serve the model under; requests for another name get status 404"
    )
    model_alias: tuple[str, ...] = setting(
        (), _NAMES, "a further name of the model; repeat the flag for several", converter=tuple
    )
    allowed_origins: tuple[str, ...] = setting(
        (),
        _ORIGINS,
        "origins whose web pages may call the server (CORS), with commas between them or as a "
        "JSON list; * is any (default: none)",
        converter=_origins,
    )
    api_key: tuple[str, ...] = field(
        default=(),
        converter=_api_keys,
        repr=False,
        metadata={
            "help": "API key that every route but /health requires; repeat the flag for several "
            "keys, each with its own prefix cache (default: XLLM_API_KEY, and the "
            "comma-separated XLLM_API_KEYS)"
        },
    )
    admin_key: tuple[str, ...] = field(
        default=(),
        converter=_admin_keys,
        repr=False,
        metadata={
            "help": "key for the routes that pause, sleep and load weights or adapters, which are "
            "off without one (default: XLLM_ADMIN_KEY)"
        },
    )
    lazy_load: bool = setting(False, FLAG, "load a model on its first request")
    max_loaded_models: int | None = setting(
        None, integer(1), "most models that are loaded at once (default: as many as fit)"
    )
    max_concurrent_requests: int = setting(
        200, integer(0), "most requests handled at once; more get status 429, and 0 is no limit"
    )
    step_timeout: float = setting(
        600.0,
        number(0, 1e6, above=True),
        "seconds that one engine step may take before the server gives up and exits",
    )
    drain_timeout: float = setting(
        30.0, number(0, 1e6), "seconds that requests get to finish after SIGTERM"
    )
