"""Seconds from `xllm serve` to ready, and on to a first chat token: the first time, and warm.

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


def start(model: str, flags: list[str]) -> tuple[float, float]:
    with serve(model, *flags) as server:
        ready = time.monotonic()
        with server.open("/v1/chat/completions", CHAT) as response:
            response.read()
        return server.start_seconds, server.start_seconds + time.monotonic() - ready


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--warm-starts", type=int, default=3, help="of which the fastest counts")
    arguments, flags = parser.parse_known_args()

    print_header("Start", "Ready", "First token")
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(HF_HOME=constants.HF_HOME, XDG_CACHE_HOME=cache)
        for name, count in {"First": 1, "Warm": arguments.warm_starts}.items():
            fastest = min(start(arguments.model, flags) for _ in range(count))
            print_row(name, *(f"{seconds:.1f}" for seconds in fastest))


if __name__ == "__main__":
    main()
