"""What the log says about a request that was refused or has failed."""

from xllm.console import log
from xllm.server.errors import ApiError, printable


def error_facts(error: ApiError) -> dict[str, object]:
    """The fields that an error adds to its request's log line."""
    return {
        "status": error.status,
        "field": error.param,
        "reason": error.reason,
    }


def outcome_of(error: ApiError) -> str:
    if error.status >= 500:
        return "failed"
    return "rejected" if error.status == 429 else "invalid"


def log_refusal(path: str, error: ApiError) -> None:
    """The log line of a request that reached no request handler."""
    log.info("request", route=printable(path), outcome=outcome_of(error), **error_facts(error))
