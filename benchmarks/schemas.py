"""How many JSON schemas are accepted, and whether what their grammars allow is valid.

    python benchmarks/schemas.py FOLDER --sample 2000 --seed 0

FOLDER holds `.json` files: bare schemas, or MaskBench's `{"schema": ..., "tests": [...]}`.
No model is used. Outputs are seeded random walks through the masks, a byte at a time, and the
`jsonschema` package judges them, with its format checks.
"""

import argparse
import json
import random
import time
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import jsonschema
from llguidance import LLTokenizer
from referencing import Registry

from xllm.engine.messages import Constraint
from xllm.errors import GenerationError
from xllm.frontend.text.grammar.matcher import new_parser, parser_error
from xllm.frontend.text.json_schema import SchemaError, json_rule
from xllm.frontend.text.json_schema.sets import SetGuard

TOKENIZER = LLTokenizer("byte")
GUARD = SetGuard(TOKENIZER, new_parser)
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
WANDER_BYTES = 300
MAX_BYTES = 6_000


class Parser:
    """llguidance's parser as a constraint, without the server's limits on time and memory."""

    def __init__(self, parser: Any) -> None:
        self.parser = parser

    @property
    def mask(self) -> bytes:
        mask: bytes = self.parser.compute_bitmask()
        if self.parser.is_error():
            raise GenerationError(parser_error(self.parser))
        return mask

    def fork(self) -> "Parser":
        return Parser(self.parser.deep_copy())

    def advance(self, token: int) -> None:
        self.parser.consume_token(token)


def compile_rule(rule: str) -> Constraint:
    lark = f"start: {rule}"
    parser = Parser(GUARD.wrap(new_parser(TOKENIZER, lark), lark))
    _ = parser.mask  # raises if the grammar is refused
    return parser


def walk(start: Constraint, rng: random.Random) -> bytes | None:
    """A random output, which hurries to its end once it is long. `None` if it finds no end."""
    constraint = start.fork()
    output = bytearray()
    while len(output) < MAX_BYTES:
        mask = int.from_bytes(constraint.mask, "little")
        allowed = [byte for byte in range(256) if mask >> byte & 1]
        hurry = rng.random() < (0.25 if len(output) < WANDER_BYTES else 0.9)
        if mask >> TOKENIZER.eos_token & 1 and (hurry or not allowed):
            return bytes(output)

        closers = [byte for byte in b'}]",' if byte in allowed]
        marks = [byte for byte in allowed if byte < 128 and not chr(byte).isalnum()]
        if hurry and closers:
            allowed = closers[:1] if len(output) > WANDER_BYTES else closers
        elif marks and rng.random() < 0.2:
            allowed = marks
        output.append(rng.choice(allowed))
        constraint.advance(output[-1])
    return None


def admits(start: Constraint, instance: Any) -> bool:
    constraint = start.fork()
    for token in [*json.dumps(instance, ensure_ascii=False).encode(), TOKENIZER.eos_token]:
        if not constraint.mask[token // 8] >> token % 8 & 1:
            return False
        if token != TOKENIZER.eos_token:
            constraint.advance(token)
    return True


def _multiple_of(_validator: Any, step: float, value: Any, _schema: Any) -> Iterator[Exception]:
    """In decimals, as the standard has it: `jsonschema` divides floats, and rejects 0.07 / 0.01."""
    if type(value) in (int, float) and Fraction(str(value)) % Fraction(str(step)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")


def validator_for(schema: Any) -> Any:
    draft = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    if "$schema" not in schema and '"items": [' in json.dumps(schema):
        draft = jsonschema.Draft7Validator
    exact = jsonschema.validators.extend(draft, {"multipleOf": _multiple_of})
    formats = jsonschema.Draft202012Validator.FORMAT_CHECKER
    return exact(schema, format_checker=formats, registry=Registry())  # fetches nothing


def judge(schema: Any, constraint: Constraint, rng: random.Random) -> tuple[str, str]:
    """What became of one walk, and the detail."""
    try:
        output = walk(constraint, rng)
    except GenerationError as error:
        return "walks that failed", str(error)
    if output is None:
        return "walks cut off", ""

    try:
        problem = next(validator_for(schema).iter_errors(json.loads(output)), None)
    except Exception as error:  # such as a pattern that Python cannot read
        return "outputs that jsonschema cannot judge", repr(error)
    if problem:
        return "invalid outputs", f"{list(problem.schema_path)[-4:]} {problem.message[-200:]}"
    return "valid outputs", ""


def measure(path: Path, walks: int) -> Iterator[tuple[str, str]]:
    """The events to count for one file, each with its detail."""
    content = json.loads(path.read_text(encoding="utf-8"))
    is_wrapped = "schema" in content and "meta" in content
    schema = content["schema"] if is_wrapped else content
    examples = content.get("tests", []) if is_wrapped else []
    yield "schemas", ""

    alone = None
    try:
        alone = compile_rule("%json " + json.dumps({**schema, "x-guidance": LAYOUT}))
        yield "accepted by llguidance alone", ""
    except GenerationError:
        pass

    ours = None
    try:
        started = time.process_time()
        rule = json_rule(schema)
        if (seconds := time.process_time() - started) > 0.2:
            yield "rewritten in over 0.2 s", f"{seconds:.2f} s"
        ours = compile_rule(rule)
        yield "accepted", ""
    except (SchemaError, GenerationError) as error:
        yield "refused", str(error)

    rng = random.Random(path.name)
    for _ in range(walks if ours else 0):
        yield judge(schema, ours, rng)
    for example in examples:
        yield from compare(example, ours, alone)


def compare(
    example: dict[str, Any], ours: Constraint | None, alone: Constraint | None
) -> Iterator[tuple[str, str]]:
    def is_admitted(constraint: Constraint | None) -> bool:
        try:
            return constraint is not None and admits(constraint, example["data"])
        except (GenerationError, UnicodeError):
            return False

    kind = "valid examples" if example["valid"] else "invalid examples"
    yield kind, ""
    admitted = is_admitted(ours)
    if admitted:
        yield f"{kind} admitted", "" if example["valid"] else json.dumps(example)
    if example["valid"] and is_admitted(alone):
        yield "valid examples admitted by llguidance alone", ""
        if not admitted:
            yield "valid examples admitted only by llguidance alone", json.dumps(example["data"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sample", type=int, help="how many schemas to draw; all by default")
    parser.add_argument("--skip", type=int, default=0, help="leave out the first of the draw")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--walks", type=int, default=3, help="outputs for each schema")
    parser.add_argument("--verbose", action="store_true", help="print each refusal and fault")
    args = parser.parse_args()

    paths = sorted(args.folder.rglob("*.json"))
    random.Random(args.seed).shuffle(paths)
    counts: Counter[str] = Counter()
    for path in paths[args.skip :][: args.sample]:
        for event, detail in measure(path, args.walks):
            counts[event] += 1
            if detail and args.verbose:
                print(f"{event}: {path.name}: {detail[:300]!r}", flush=True)

    for event, count in sorted(counts.items()):
        share = f" ({count / counts['schemas']:.1%})" if event.startswith("accepted") else ""
        print(f"{count:7} {event}{share}")


if __name__ == "__main__":
    main()
