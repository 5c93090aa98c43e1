"""The sandbox's program: it holds the tokenizer, and forks a child with limits for each grammar.

Its standard input has a JSON line with the tokenizer, and then one for each grammar. It answers
each grammar with a JSON line that holds the fields of a `Verdict`.
"""

import json
import os
import random
import resource
import signal
import sys
import time
from contextlib import suppress
from functools import partial
from typing import NamedTuple, NoReturn

import psutil
from llguidance import LLMatcher, LLTokenizer, grammar_from

from xllm.frontend.text.grammar.matcher import new_parser, parser_error
from xllm.frontend.text.json_schema.explain import explain

MAX_BYTES = 256 * 2**20
_STACK_BYTES = 2 * 2**20  # a quarter of a thread's, so what passes here has room to spare there
_WALK_TOKENS = 64
_WALK_SECONDS = 0.02
_LONGEST_PROBLEM = 500


class Verdict(NamedTuple):
    """How a grammar's trial ended."""

    problem: str | None = None
    lark: str | None = None
    """The grammar in Lark, if it had to be converted."""
    bytes: int = 0
    """The memory that it took."""
    timed_out: bool = False


def main() -> None:
    setup = json.loads(sys.stdin.readline())
    tokenizer = LLTokenizer(setup["tokenizer"], setup["vocab_size"], setup["eos_tokens"])
    for line in sys.stdin:
        verdict = _try_in_child(tokenizer, **json.loads(line))
        print(json.dumps(verdict._asdict()), flush=True)


def _try_in_child(tokenizer: LLTokenizer, text: str, may_be_gbnf: bool, seconds: float) -> Verdict:
    reading, writing = os.pipe()
    child = os.fork()
    if child == 0:
        _be_child(tokenizer, text, may_be_gbnf, seconds, writing)

    os.close(writing)
    with open(reading, "rb") as pipe:  # noqa: PTH123
        answer = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    if status == 0:
        return Verdict(*json.loads(answer))
    if status == -signal.SIGPROF:
        return Verdict(f"it takes more than the limit of {seconds:g} s", timed_out=True)
    if status in (-signal.SIGSEGV, -signal.SIGBUS):
        return Verdict("its rules or references nest too deeply")
    return Verdict(f"it takes more than the limit of {MAX_BYTES // 2**20} MiB")


def _be_child(
    tokenizer: LLTokenizer, text: str, may_be_gbnf: bool, seconds: float, pipe: int
) -> NoReturn:
    status = 1
    try:
        _limit_resources(seconds)
        verdict = _try(tokenizer, text, may_be_gbnf)
        with open(pipe, "w") as answer:
            json.dump(verdict, answer)
        status = 0
    finally:
        os._exit(status)


def _limit_resources(seconds: float) -> None:
    """Passing any of these limits ends the process."""
    limits = {
        resource.RLIMIT_AS: psutil.Process().memory_info().vms + MAX_BYTES,
        resource.RLIMIT_STACK: _STACK_BYTES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        soft, hard = resource.getrlimit(kind)
        if soft == resource.RLIM_INFINITY or limit < soft:
            with suppress(ValueError, OSError):  # macOS refuses some; the timer still holds
                resource.setrlimit(kind, (limit, hard))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # where Rust reports a crash


def _try(tokenizer: LLTokenizer, text: str, may_be_gbnf: bool) -> Verdict:
    process = psutil.Process()
    before = process.memory_info().vms
    try:
        lark = grammar_from("grammar", text) if may_be_gbnf else text
        parser = new_parser(tokenizer, lark)
    except ValueError as error:
        return Verdict(str(error)[:_LONGEST_PROBLEM])

    parser.compute_bitmask()
    if parser.is_error():
        in_schema = None if may_be_gbnf else explain(lark, partial(_compiles, tokenizer))
        return Verdict((in_schema or parser_error(parser))[:_LONGEST_PROBLEM])

    _walk(parser)
    return Verdict(lark=lark if may_be_gbnf else None, bytes=process.memory_info().vms - before)


def _compiles(tokenizer: LLTokenizer, lark: str) -> bool:
    return not new_parser(tokenizer, lark).is_error()


def _walk(parser: LLMatcher) -> None:
    """Generate a few random tokens, so that a crash beyond the first mask happens here."""
    choices = random.Random(0)
    deadline = time.process_time() + _WALK_SECONDS
    for _ in range(_WALK_TOKENS):
        if parser.is_stopped() or time.process_time() > deadline:
            return
        allowed = parser.compute_logit_bias()  # a byte for each token, 0 if it is ruled out
        start = choices.randrange(len(allowed))
        skipped = len(allowed) - len((allowed[start:] + allowed[:start]).lstrip(b"\0"))
        parser.consume_token((start + skipped) % len(allowed))
