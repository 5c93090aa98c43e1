"""What each way of choosing tokens costs in decoding speed, over HTTP."""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from harness import MODEL, Server, prose, serve

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "bio": {"type": "string", "maxLength": 80}},
    "required": ["name", "age", "bio"],
}
PEOPLE = {"type": "array", "items": PERSON, "minItems": 100}
WAYS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature only": {},
    "top-p": {"top_p": 0.9},
    "penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.2},
    "5 logprobs": {"logprobs": 5},
    "JSON schema": {"response_format": {"type": "json_schema", "schema": PEOPLE}, "ignore_eos": False},
}
TOKENS = 48


def rate(server: Server, way: dict[str, Any], clients: int, rng: random.Random) -> float:
    def decode(prompt: str) -> float:
        body = {"prompt": prompt, "max_tokens": TOKENS, "ignore_eos": True, "temperature": 0.8, **way}
        times = [time.perf_counter() for _ in server.stream(body)]
        return (TOKENS - 1) / (times[-1] - times[0])

    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(decode, [prose(rng, 4) for _ in range(clients)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    rng, rates = random.Random(0), dict[tuple[str, int], list[float]]()
    with serve(parser.parse_args().model) as server:
        for clients in [1] * 7 + [16] * 3:  # in turns, so that a drift of the machine hits all alike
            for name, way in WAYS.items():
                rates.setdefault((name, clients), []).append(rate(server, way, clients, rng))
    print("| tokens/s | 1 client | 16 clients |\n|---|---|---|")
    for name in WAYS:
        print(f"| {name} |", " | ".join(f"{statistics.median(rates[name, n]):.1f}" for n in (1, 16)), "|")


if __name__ == "__main__":
    main()
