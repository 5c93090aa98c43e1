"""Many clients, too few KV pages, hang-ups and bad requests. Exits non-zero if anything goes wrong."""

import argparse
import json
import random
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import Any
from urllib.error import HTTPError

import psutil

from harness import Server, prose, serve

BAD = [
    {"prompt": ""},
    {"prompt": [10**7]},
    {"n": 10**8},
    {"temperature": "hot"},
    {"regex": "("},
    {"max_tokens": 10**6},
]
GROWTH_ALLOWED = 1.03


def seeded_requests(count: int) -> list[dict[str, Any]]:
    rng = random.Random(0)
    prefixes = ["", prose(rng, 40), prose(rng, 70)]
    extras = [
        {},
        {"n": 2},
        {"stop": ["the"]},
        {"regex": "[a-z ]{30,90}"},
        {"repetition_penalty": 1.2},
        {"priority": "HIGH"},
    ]
    return [
        {
            "prompt": rng.choice(prefixes) + prose(rng, rng.randint(2, 20)),
            "max_tokens": rng.randint(4, 48),
            "seed": seed,
        }
        | {"logprobs": 0, **rng.choice(extras)}
        for seed in range(count)
    ]


def answer(
    server: Server, body: dict[str, Any], stream: bool
) -> dict[int, tuple[str, list[float]]]:
    """The text and the logprobs of each choice."""
    if stream:
        events = list(server.stream(body))
    else:
        with server.open("/v1/completions", body) as response:
            events = [json.load(response)]
    choices: dict[int, tuple[str, list[float]]] = {}
    for choice in (choice for event in events for choice in event["choices"]):
        text, logprobs = choices.get(choice["index"], ("", []))
        choices[choice["index"]] = (
            text + choice["text"],
            logprobs + choice["logprobs"]["token_logprobs"],
        )
    return choices


def client(
    server: Server, cases: list[tuple[dict[str, Any], object]], number: int, deadline: float
) -> Counter[str]:
    rng, seen = random.Random(number), Counter[str]()
    while time.monotonic() < deadline:
        (body, expected), dice = rng.choice(cases), rng.random()
        try:
            if dice < 0.1:
                answer(server, body | rng.choice(BAD), stream=False)
                seen["FAULT: a bad request was accepted"] += 1
            elif dice < 0.3:
                with closing(server.stream(body)) as events:
                    list(islice(events, rng.randint(1, 4)))
                seen["hung up"] += 1
            else:
                seen[
                    "equal"
                    if answer(server, body, dice < 0.65) == expected
                    else "FAULT: a reply differs"
                ] += 1
        except HTTPError as error:
            seen[
                "refused" if error.code == 400 and dice < 0.1 else f"FAULT: status {error.code}"
            ] += 1
    return seen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--cases", type=int, default=40)
    parser.add_argument("--cache-bytes", type=int, default=30_000_000)
    arguments = parser.parse_args()

    # A hang-up frees its place a moment after its client has come back for another.
    flags = (
        f"--max_cache_size={arguments.cache_bytes}",
        f"--max_concurrent_requests={2 * arguments.clients}",
    )
    with (
        serve(arguments.model, "--device=cpu", *flags) as server,
        ThreadPoolExecutor(arguments.clients) as pool,
    ):
        cases = [
            (body, answer(server, body, stream=False)) for body in seeded_requests(arguments.cases)
        ]
        deadline, resident = time.monotonic() + arguments.seconds, []
        futures = [
            pool.submit(client, server, cases, number, deadline)
            for number in range(arguments.clients)
        ]
        while time.monotonic() < deadline:
            resident.append(psutil.Process(server.pid).memory_info().rss / 1e6)
            time.sleep(arguments.seconds / 100)
        seen = sum((future.result() for future in futures), Counter[str]())
        time.sleep(1)
        early, late = statistics.median(resident[25:50]), statistics.median(resident[-15:])
        seen["preemptions"] = int(server.metric("xllm_preemptions_total"))
        seen["FAULT: pages leaked"] = int(server.metric("xllm_kv_pages_used"))
        seen["FAULT: requests failed"] = int(server.metric('xllm_requests_total{outcome="failed"}'))
        seen["FAULT: nothing was preempted"] = int(not seen["preemptions"])
        seen["FAULT: memory grew"] = int(late > GROWTH_ALLOWED * early)
    print(dict(+seen), f"resident {early:.0f} MB in the second quarter, {late:.0f} MB at the end")
    raise SystemExit(any(name.startswith("FAULT") for name in +seen))


if __name__ == "__main__":
    main()
