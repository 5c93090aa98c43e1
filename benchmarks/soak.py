"""A soak test: many clients, too few KV pages, hang-ups and bad requests. Fails on any fault."""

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

from harness import SMALL_MODEL, Server, prose, serve

BAD_FIELDS = [
    {"prompt": ""},
    {"prompt": [10**7]},
    {"n": 10**8},
    {"temperature": "hot"},
    {"regex": "("},
    {"prompt": [1] * 10**4},  # longer than the KV cache
]
MAX_MEMORY_GROWTH = 1.03
ACTIONS = {"send a bad request": 10, "hang up": 20, "stream": 35, "wait for the whole reply": 35}
"""What a client does with a request, in percent."""

Answer = dict[int, tuple[str, list[float]]]
"""The text and the logprobs of each choice."""

Case = tuple[dict[str, Any], Answer]
"""A request, and its answer from an idle server."""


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
            "logprobs": 0,
            **rng.choice(extras),
        }
        for seed in range(count)
    ]


def answer(server: Server, body: dict[str, Any], stream: bool) -> Answer:
    if stream:
        events = list(server.stream(body))
    else:
        with server.open("/v1/completions", body) as response:
            events = [json.load(response)]

    choices: Answer = {}
    for event in events:
        for choice in event["choices"]:
            text, logprobs = choices.get(choice["index"], ("", []))
            text += choice["text"]
            logprobs += choice["logprobs"]["token_logprobs"]
            choices[choice["index"]] = (text, logprobs)
    return choices


def act(server: Server, action: str, case: Case, rng: random.Random) -> str:
    """Send one request, and name the outcome."""
    body, expected = case
    try:
        if action == "send a bad request":
            answer(server, body | rng.choice(BAD_FIELDS), stream=False)
            return "FAULT: a bad request was accepted"
        if action == "hang up":
            with closing(server.stream(body)) as events:
                list(islice(events, rng.randint(1, 4)))
            return "hung up"
        actual = answer(server, body, stream=action == "stream")
    except HTTPError as error:
        if action == "send a bad request" and error.code == 400:
            return "refused"
        return f"FAULT: status {error.code}"
    return "equal" if actual == expected else "FAULT: a reply differs"


def client(server: Server, cases: list[Case], seed: int, deadline: float) -> Counter[str]:
    rng = random.Random(seed)
    outcomes = Counter[str]()
    while time.monotonic() < deadline:
        [action] = rng.choices(list(ACTIONS), list(ACTIONS.values()))
        outcomes[act(server, action, rng.choice(cases), rng)] += 1
    return outcomes


def soak(
    server: Server, cases: list[Case], clients: int, seconds: float
) -> tuple[Counter[str], list[float]]:
    """The clients' outcomes, and about a hundred readings of the server's memory."""
    deadline = time.monotonic() + seconds
    resident = []
    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(client, server, cases, seed, deadline) for seed in range(clients)]
        while time.monotonic() < deadline:
            resident.append(server.resident_bytes() / 1e6)
            time.sleep(seconds / 100)
    return sum((future.result() for future in futures), Counter[str]()), resident


def outcomes_in_metrics(server: Server) -> dict[str, int]:
    preemptions = int(server.metric("xllm_preemptions_total"))
    return {
        "preemptions": preemptions,
        "FAULT: pages leaked": int(server.metric("xllm_kv_pages_used")),
        "FAULT: requests failed": int(server.metric('xllm_requests_total{outcome="failed"}')),
        "FAULT: nothing was preempted": int(not preemptions),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--cases", type=int, default=40, help="different requests")
    parser.add_argument("--cache-bytes", type=int, default=30_000_000, help="size of the KV cache")
    arguments = parser.parse_args()

    flags = (
        "--device=cpu",
        f"--max-cache-size={arguments.cache_bytes}",
        # A hang-up frees its place a moment after its client has come back for another.
        f"--max-concurrent-requests={2 * arguments.clients}",
    )
    with serve(arguments.model, *flags) as server:
        bodies = seeded_requests(arguments.cases)
        cases = [(body, answer(server, body, stream=False)) for body in bodies]
        outcomes, resident = soak(server, cases, arguments.clients, arguments.seconds)
        time.sleep(1)  # for the last hang-ups to be noticed
        outcomes.update(outcomes_in_metrics(server))

    early = statistics.median(resident[25:50])
    late = statistics.median(resident[-15:])
    outcomes["FAULT: memory grew"] = int(late > MAX_MEMORY_GROWTH * early)
    seen = {name: count for name, count in outcomes.items() if count}
    print(seen, f"resident {early:.0f} MB in the second quarter, {late:.0f} MB at the end")
    raise SystemExit(any(name.startswith("FAULT") for name in seen))


if __name__ == "__main__":
    main()
