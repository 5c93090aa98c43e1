"""The server's settings. The command line makes its flags from them."""

from attrs import frozen

from xllm.checks import TEXT, Check, integer, number
from xllm.config import setting

_WORD = Check(
    "a string that is not empty", lambda value: isinstance(value, str) and bool(value.strip())
)


@frozen(kw_only=True)
class ServerConfig:
    host: str = setting("127.0.0.1", _WORD, "address to listen on")
    port: int = setting(8000, integer(0, 65535), "port to listen on; 0 picks a free one")
    model_id: str | None = setting(
        None, TEXT, "name to serve the model under; requests for any other are then refused"
    )
    api_key: str | None = setting(
        None, _WORD, "key for every route but /health (default: XLLM_API_KEY)", repr=False
    )
    max_concurrent_requests: int = setting(200, integer(0), "more get status 429; 0 is no limit")
    step_timeout: float = setting(
        600.0, number(0, 1e6, above=True), "seconds in one step before the engine counts as hung"
    )
    drain_timeout: float = setting(
        30.0, number(0, 1e6), "seconds that requests get to finish after SIGTERM"
    )
