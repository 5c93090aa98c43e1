"""Seconds from `xllm serve` to ready, to a first chat token and to the draft: first, and warm.

The first time has an empty cache of xllm's own. The model is downloaded and in the page cache.
Other arguments go to the server.
"""

import argparse
import os
import tempfile
import time

from huggingface_hub import constants

from harness import MODEL, print_header, print_row, serve

CHAT = {"messages": [{"role": "user", "content": "What is a kernel?"}], "max_tokens": 1}


def start(model: str, flags: list[str]) -> tuple[float, float, float]:
    with serve(model, *flags) as server:
        started = time.monotonic() - server.start_seconds
        with server.open("/v1/chat/completions", CHAT) as response:
            response.read()
        first_token = time.monotonic() - started
        server.wait_for_draft()
        return server.start_seconds, first_token, time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--warm-starts", type=int, default=3, help="of which the fastest counts")
    arguments, flags = parser.parse_known_args()

    print_header("Start", "Ready", "First token", "Draft ready")
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(HF_HOME=constants.HF_HOME, XDG_CACHE_HOME=cache)
        for name, count in {"First": 1, "Warm": arguments.warm_starts}.items():
            fastest = min(start(arguments.model, flags) for _ in range(count))
            print_row(name, *(f"{seconds:.1f}" for seconds in fastest))


if __name__ == "__main__":
    main()
