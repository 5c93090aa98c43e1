"""JSON schemas as grammars: what they allow is valid, and what users expect is allowed."""

import datetime as dt
import ipaddress
import json
import random
import re
import uuid
from decimal import Decimal
from fractions import Fraction
from itertools import permutations, product
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest
from jsonschema import Draft202012Validator
from llguidance import LLTokenizer, TokenizerWrapper

from xllm import RequestError, SamplingParams
from xllm.frontend.text.grammar.matcher import new_parser
from xllm.frontend.text.json_schema import SchemaError, json_rule
from xllm.frontend.text.json_schema.limits import Budget
from xllm.frontend.text.json_schema.patterns import parse_pattern
from xllm.frontend.text.json_schema.regular import Matcher
from xllm.frontend.text.json_schema.sets import SetGuard


class Tokens:
    """Every byte, and tokens that straddle the ends of strings, numbers and items."""

    tokens = (
        *(bytes([byte]) for byte in range(256)),
        *b'"a|a"|ab|",|"]|"}|"},|"],|["|{"| "|":|, |, "|a", "a|["a", "a"]|],|},|true|e]'.split(
            b"|"
        ),
        *b"1,|1]|1.|.0|1.0|00|-0| 1| -|[1, 1|, 1|0}|2, ".split(b"|"),
        b"<eos>",
    )
    eos_token_id = len(tokens) - 1
    bos_token_id = None
    special_token_ids = (eos_token_id,)

    def __call__(self, text):
        return list(text if isinstance(text, bytes) else text.encode())


EOS = Tokens.eos_token_id
TOKENIZER = LLTokenizer(TokenizerWrapper(Tokens()))
GUARD = SetGuard(TOKENIZER, new_parser)


def guarded(lark):
    return GUARD.wrap(new_parser(TOKENIZER, lark), lark)


def compiled(schema):
    parser = guarded(f"start: {json_rule(schema)}")
    assert not parser.is_error(), parser.get_error()
    return parser


def allowed(parser):
    bits = np.unpackbits(np.frombuffer(parser.compute_bitmask(), np.uint8), bitorder="little")
    assert not parser.is_error(), parser.get_error()
    return np.flatnonzero(bits).tolist()


def admits_text(start, text):
    parser = start.deep_copy()
    for byte in text.encode():
        if byte not in allowed(parser):
            return False
        parser.consume_token(byte)
    return EOS in allowed(parser)


def admits(start, value):
    return admits_text(start, json.dumps(value, ensure_ascii=False))


def outputs(start, count, seed=0):
    """Random finished outputs, which favour few characters so that duplicates are tempting."""
    rng = random.Random(seed)
    favoured = {*b'ab01."]},-', *range(256, EOS + 1)}
    for _ in range(count):
        parser = start.deep_copy()
        text = b""
        while len(text) < 600:
            tokens = allowed(parser)
            likely = [token for token in tokens if token in favoured]
            closers = [token for token in tokens if token in (*b'"]}', EOS)]
            if closers and len(text) > 80 and rng.random() < 0.8:
                likely = closers
            token = rng.choice(likely if likely and rng.random() < 0.85 else tokens)
            if token == EOS:
                yield text.decode()
                break
            parser.consume_token(token)
            text += Tokens.tokens[token]


def all_outputs(parser, text=b""):
    """Every output of a finite grammar, a byte at a time. A dead end fails the test."""
    for token in allowed(parser):
        if token == EOS:
            yield text.decode()
        elif token < 256:
            following = parser.deep_copy()
            following.consume_token(token)
            yield from all_outputs(following, text + bytes([token]))


def assert_outputs_are_valid(schema, start, count=25):
    validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
    finished = list(outputs(start, count))
    assert finished
    assert [text for text in finished if not validator.is_valid(json.loads(text))] == []


def obj(required="", closed=False, **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {**schema, "additionalProperties": False} if closed else schema


def set_of(items, **more):
    return {"type": "array", "items": items, "uniqueItems": True, **more}


def text(**more):
    return {"type": "string", **more}


INT = {"type": "integer"}
NUMBER = {"type": "number"}
BOOL = {"type": "boolean"}
STR = text()

# name: (schema, values that it must allow, values that it must not)
CASES = {
    "annotating format": (text(format="password"), ["", "a b"], [1]),
    "leap years": (text(format="date"), ["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29"]),
    "lookahead beside a format": (
        text(format="email", pattern=r"^(?!\.)(?!.*\.\.)[\w.]+@[a-z.]+$"),
        ["a.b@c.org"],
        [".a@c.org", "a..b@c.org", "a-b@c.org"],
    ),
    "password rules": (
        text(minLength=4, pattern=r"^(?=.*[A-Z])(?=.*\d).+$"),
        ["abC1", '1"\\Z'],
        ["abc1", "C1"],
    ),
    "decimal as text": (
        text(pattern=r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"),
        ["1.50", "-.5"],
        ["", "-."],
    ),
    "spaces of Python": (text(pattern=r"^\S[^\s][\s\S]$"), ["ab\x1c"], ["\x1cab", "a\x85b"]),
    "spaces of JavaScript": (text(pattern=r"^(\s|\S)$"), [" ", "a"], ["\ufeff"]),
    "a keyword of draft 3 alone": ({**INT, "extends": STR}, [1], ["a"]),
    "control characters": (text(maxLength=2), ["\n\x01", "é😀"], ["\n\n\n"]),
    "oneOf of overlapping ranges": (
        {"oneOf": [{**INT, "minimum": 3}, {**INT, "maximum": 5}]},
        [2, 6],
        [3, 5],
    ),
    "oneOf of number and integer": ({"oneOf": [NUMBER, INT]}, [1.5], [1, 1.0]),
    "oneOf of patterns": (
        {"oneOf": [text(pattern="a"), text(pattern="b"), {"const": "aa"}]},
        ["a", "cb"],
        ["ab", "aa"],
    ),
    "oneOf of required keys": (
        {**obj(a=INT, b=INT), "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "oneOf of closed objects": (
        {"oneOf": [obj(closed=True, a=INT), obj(closed=True, b=INT)]},
        [{"a": 1}, {"b": 1}],
        [{}],
    ),
    "oneOf of lists": (
        {"oneOf": [{"type": "array", "items": INT}, {"type": "array", "items": STR}]},
        [[1, 2], ["a"]],
        [[], [1, "a"]],
    ),
    "pattern that repeats a key": (
        {**obj(closed=True, a=INT), "patternProperties": {"^a$": {"minimum": 5}}},
        [{"a": 5}, {}],
        [{"a": 4}],
    ),
    "overlapping key patterns": (
        {"type": "object", "patternProperties": {"a": INT, "b": {"enum": [1, "x"]}}},
        [{"a": 2, "b": "x", "ab": 1, "c": None}],
        [{"ab": 2}, {"ab": "x"}],
    ),
    "names of properties": (
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": INT},
        [{"b": 1, "a": 2}],
        [{"c": 1}],
    ),
    "counted properties": (
        {**obj(a=INT, b=INT, c=INT), "minProperties": 2, "maxProperties": 2},
        [{"a": 1, "c": 1}, {"b": 1, "z": 1}],
        [{"a": 1}, {"a": 1, "b": 1, "z": 1}],
    ),
    "counted free keys": (
        {"type": "object", "additionalProperties": BOOL, "minProperties": 3},
        [{"a": True, "b": True, "": True}],
        [{"a": True, "b": True}],
    ),
    "dependent keys": (
        {**obj(a=INT, b=INT), "dependentRequired": {"a": ["b"]}},
        [{}, {"b": 1}, {"a": 1, "b": 1}],
        [{"a": 1}],
    ),
    "if, then and else": (
        {
            **obj("k", k={"enum": [1, 2]}, v={}),
            "if": {"properties": {"k": {"const": 1}}},
            "then": obj(v=INT),
            "else": obj(v=STR),
        },
        [{"k": 1, "v": 1}, {"k": 2, "v": "a"}],
        [{"k": 1, "v": "a"}, {"k": 2, "v": 1}],
    ),
    "not": ({"not": {"enum": ["a", 0, None]}}, ["ab", 0.5, True, []], ["a", 0, None]),
    "contains": ({"type": "array", "contains": {"const": 1}}, [[2, 1, 3]], [[], [2]]),
    "unevaluated properties": (
        {"allOf": [obj(a=INT), obj(b=INT)], "unevaluatedProperties": False},
        [{"a": 1, "b": 2}],
        [{"c": 1}],
    ),
    "constant containers": ({"enum": [[1, "a"], {"a": [None]}]}, [[1, "a"], {"a": [None]}], [[1]]),
    "recursion beside keywords": (
        {**obj(next={"$ref": "#", "required": ["n"]}, n=INT)},
        [{"next": {"next": {"n": 1}, "n": 2}}],
        [{"next": {}}],
    ),
    "an optional key that never ends": (
        {
            **obj(closed=True, a={"$ref": "#/$defs/a"}),
            "$defs": {"a": obj("a", a={"$ref": "#/$defs/a"})},
        },
        [{}],
        [{"a": {}}],
    ),
    "ids and anchors": (
        {
            "$id": "https://example.com/root",
            **obj("ab", a={"$ref": "other#/$defs/x"}, b={"$ref": "#flag"}),
            "$defs": {"o": {"$id": "other", "$defs": {"x": INT}}, "f": {"$anchor": "flag", **BOOL}},
        },
        [{"a": 1, "b": True}],
        [{"a": True, "b": True}, {"a": 1, "b": 1}],
    ),
    "64-bit bounds": ({**INT, "minimum": 0, "maximum": 2**64 - 1}, [0, 2**64 - 1], [-1, 2**64]),
    "keys required before they are described": (
        {"anyOf": [{"required": ["b"]}], **obj(a=INT, b=INT)},
        [{"a": 1, "b": 1}],
        [{"a": 1}],
    ),
    "set of strings": (set_of(STR), [["b", "a", "ab", "", 'a"']], [["a", "b", "a"], ["", ""]]),
    "set of integers": (set_of(INT), [[1, 10, 0, -1, 2**60, 2**60 + 1]], [[1, 1]]),
    "set of numbers": (
        set_of(NUMBER),
        [[1.0, 1.05, 0.0, -0.5]],
        [[1, 1.0], [0, -0.0], [0.00001, 1e-5]],
    ),
    "set of bounded numbers": (
        set_of({**NUMBER, "minimum": 0, "maximum": 1}),
        [[1, 0.0]],
        [[1, 1.0]],
    ),
    "set of objects": (
        set_of(obj("a", closed=True, a=INT, b={"type": "array", "items": BOOL})),
        [[{"a": 1}, {"a": 1, "b": [True, True]}, {"a": 1, "b": [True]}]],
        [[{"a": 1, "b": []}, {"a": 1, "b": []}]],
    ),
    "set of anything": (
        set_of({}),
        [[1, True, "1", [1], {"a": 1}, [], {}, None]],
        [[{"a": 1, "b": 2}, {"b": 2, "a": 1.0}]],
    ),
    "a set or a list, by tag": (
        {
            "oneOf": [
                obj("k", k={"const": 1}, v=set_of(INT)),
                obj("k", k={"const": 2}, v={"type": "array", "items": INT}),
            ]
        },
        [{"k": 2, "v": [1, 1]}, {"k": 1, "v": [1, 2]}],
        [{"k": 1, "v": [1, 1]}],
    ),
}


@pytest.mark.parametrize(("schema", "wanted", "unwanted"), CASES.values(), ids=CASES)
def test_a_grammar_allows_the_expected_values_and_only_valid_ones(schema, wanted, unwanted):
    start = compiled(schema)

    assert [value for value in wanted if not admits(start, value)] == []
    assert [value for value in unwanted if admits(start, value)] == []
    assert_outputs_are_valid(schema, start)


@pytest.mark.parametrize(
    ("items", "values"),
    [
        ({"enum": ["a", "ab", "b"]}, ["a", "ab", "b"]),
        (text(pattern="^[ab]xy$"), ["axy", "bxy"]),
        ({"type": ["boolean", "null"]}, [True, False, None]),
        ({**INT, "minimum": 9, "maximum": 11}, [9, 10, 11]),
        ({"enum": [1, 12, 1.5]}, [1, 12, 1.5]),
        (obj("ab", closed=True, a=BOOL, b={"const": 1}), [{"a": a, "b": 1} for a in (True, False)]),
        (set_of({"enum": [1, 2]}, minItems=1), [[1], [2], [1, 2], [2, 1]]),
    ],
)
def test_a_set_of_few_values_has_every_order_and_no_dead_end(items, values):
    schema = set_of(items)
    start = compiled(schema)
    orders = (order for size in range(len(values) + 1) for order in permutations(values, size))

    assert set(all_outputs(start)) == set(map(json.dumps, orders))
    assert_outputs_are_valid(schema, start)


def test_a_repeated_key_does_not_count_towards_min_properties():
    start = compiled({"type": "object", "minProperties": 2})

    assert admits_text(start, '{"a": 1, "b": 1}')
    assert not admits_text(start, '{"a": 1, "a": 2}')


def test_forks_of_a_set_do_not_share_their_items():
    parent = compiled(set_of(INT)).deep_copy()
    for byte in b"[1, ":
        parent.consume_token(byte)
    child = parent.deep_copy()

    assert admits_text(child, "2, 3]")
    assert admits_text(parent, "3, 2]")
    assert not admits_text(parent, "2, 1]")


def test_sets_work_in_a_grammar_with_several_schemas():
    lark = f'start: "A" a | "B" b\na: {json_rule(set_of(INT))}\nb: {json_rule({"type": "array"})}'
    start = guarded(lark)

    assert admits_text(start, "A[1, 2]")
    assert not admits_text(start, "A[1, 1]")
    assert admits_text(start, "B[1, 1]")


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, pydantic.Field(ge=1, le=9)]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: "Pet | None" = None


Pet = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
Dog.model_rebuild()


@pytest.mark.parametrize(
    ("annotation", "example"),
    [
        (Pet, {"kind": "dog", "friend": {"kind": "cat", "lives": 9}}),
        (Annotated[set[str], pydantic.Field(min_length=3)], ["a", "b", "c"]),
        (frozenset[tuple[int, bool]], [[1, True], [1, False]]),
        (dict[Literal["a", "b"], int], {"b": 1, "a": 2}),
        (dict[uuid.UUID, bool], {str(uuid.UUID(int=7)): True}),
        (Path, "/tmp/a b"),
        (pydantic.SecretStr, "hunter2"),
        (pydantic.UUID4, str(uuid.UUID(int=7, version=4))),
        (pydantic.IPvAnyAddress, "::1"),
        (pydantic.IPvAnyNetwork, "2001:db8::/32"),
        (pydantic.IPvAnyInterface, "10.0.0.1/8"),
        (ipaddress.IPv4Network, "10.128.0.0/9"),
        (pydantic.Base64Bytes, "YQ=="),
        (Fraction, "1/3"),
        (dt.datetime, "2024-02-29T12:00:00.5+01:00"),
        (dt.date, "2024-12-31"),
        (re.Pattern, r"^(\d{3}-)?[a-z]+$"),
    ],
)
def test_pydantic_reads_what_its_schemas_allow(annotation, example):
    adapter = pydantic.TypeAdapter(annotation)
    start = compiled(adapter.json_schema())
    finished = list(outputs(start, 10))

    assert admits(start, example)
    assert finished
    for output in finished:
        adapter.validate_json(output)


@pytest.mark.parametrize(
    ("annotation", "example"),
    [
        (Annotated[Decimal, pydantic.Field(max_digits=5, decimal_places=2)], "12.50"),
        (pydantic.HttpUrl, "https://example.com:8080/a%20b?c=d#e"),
        (dt.timedelta, "P1DT2H"),
    ],
)
def test_types_that_pydantic_describes_only_in_part(annotation, example):
    schema = pydantic.TypeAdapter(annotation).json_schema()
    start = compiled(schema)

    assert admits(start, example)
    assert_outputs_are_valid(schema, start)


@pytest.mark.parametrize("step", ["0.01", "0.07", "0.000001", "0.25", "2.5"])
def test_multiples_are_exact_in_decimals(step):
    start = compiled({**NUMBER, "multipleOf": float(step)})

    assert admits_text(start, f"{(Decimal(step) * 6).normalize():f}")
    assert not admits_text(start, f"{Decimal(step) / 2:f}")


def test_ranges_are_exact_at_their_ends():
    ends = [-10, -1.5, -0.05, 0, 0.05, 0.125, 1, 9, 12.34, 100]
    values = sorted({round(end + offset, 4) for end in ends for offset in (0, 1e-4, -1e-4, -0.04)})
    rng = random.Random(0)
    for _ in range(40):
        low, high = sorted(rng.sample(ends, 2))
        schema = {
            rng.choice(["minimum", "exclusiveMinimum"]): low,
            rng.choice(["maximum", "exclusiveMaximum"]): high,
        }
        start = compiled(schema)

        admitted = [value for value in values if admits(start, value)]
        assert admitted == list(filter(Draft202012Validator(schema).is_valid, values)), schema


def test_a_string_that_only_llguidance_refuses_is_named(llm):
    schema = obj(a=text(pattern="^x+$"), b=text(pattern="^(ab)+$", minLength=10**5))

    with pytest.raises(RequestError, match="#/properties/b: its pattern"):
        llm.generate("Hello", SamplingParams(json_schema=schema))


def test_a_random_model_fills_a_set_without_repeating_itself(llm):
    schema = set_of({"enum": ["red", "green", "blue", 7]}, minItems=4)
    params = SamplingParams(json_schema=schema, n=8, seed=0, temperature=10, max_tokens=100)

    answers = [json.loads(output.text) for output in llm.generate("Hello", params)[0].outputs]

    assert [set(answer) for answer in answers] == [{"red", "green", "blue", 7}] * 8
    assert len(set(map(tuple, answers))) > 1


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    leaves = [
        lambda: {"type": rng.sample(["integer", "string", "array", "object", "null"], 2)},
        lambda: {"enum": rng.sample(VALUES, 4)},
        lambda: {rng.choice(["minimum", "exclusiveMaximum"]): rng.randrange(3)},
        lambda: {"pattern": rng.choice(["^a", "b$", "^(?!ab)", "^[ab]*$"])},
        lambda: {rng.choice(["min", "max"]) + rng.choice(["Length", "Items", "Properties"]): 1},
        lambda: {"required": [rng.choice("ab")]},
        lambda: {"uniqueItems": True},
    ]
    branches = [
        lambda: {rng.choice(["oneOf", "anyOf", "allOf"]): [inner(), inner()]},
        lambda: {rng.choice(["not", "items", "contains", "additionalProperties"]): inner()},
        lambda: {"if": inner(), "then": inner(), "else": inner()},
        lambda: {"properties": {rng.choice("ab"): inner()}},
        lambda: {"patternProperties": {rng.choice(["a", "^b$"]): inner()}},
        lambda: {"prefixItems": [inner()]},
        lambda: {"propertyNames": inner()},
        lambda: {"dependentSchemas": {"a": inner()}},
    ]
    makers = rng.choices(leaves + 2 * branches if depth else leaves, k=2)
    return {keyword: value for make in makers for keyword, value in make().items()}


VALUES = [None, True, 0, 1, 2, 1.5, "", "a", "ab", "b", [], [1], [1, 1], ["a", 0], {}]
VALUES += [{"a": 1}, {"b": "a"}, {"a": "b", "b": []}, {"c": None}]


def check_random_schema(seed):
    """Returns whether the schema was accepted."""
    schema = random_schema(random.Random(seed), 2)
    validator = Draft202012Validator(schema)
    try:
        start = compiled(schema)
    except SchemaError:
        return False

    admitted = [value for value in VALUES if admits(start, value)]
    walked = [json.loads(output) for output in outputs(start, 6, seed)]
    assert [value for value in admitted + walked if not validator.is_valid(value)] == [], schema
    words = [value for value in VALUES if value is None or isinstance(value, bool | str)]
    assert [v for v in words if validator.is_valid(v) and v not in admitted] == [], schema
    return True


def test_random_schemas_agree_with_a_validator():
    accepted = sum(map(check_random_schema, range(120)))

    assert accepted >= 100


def random_pattern(rng, depth):
    def inner():
        return random_pattern(rng, depth - 1)

    atoms = ["a", "b*", "[^a]", ".?", "(ab|b){1,2}", "^", "$"]
    if depth:
        atoms += [f"(?={inner()})", f"(?!{inner()})", f"({inner()}|{inner()})", f"({inner()})?"]
    return "".join(rng.choices(atoms, k=rng.randint(1, 3)))


def test_patterns_match_what_python_matches():
    texts = ["".join(letters) for size in range(4) for letters in product("abc", repeat=size)]
    for seed in range(300):
        pattern = random_pattern(random.Random(seed), 2)
        regex = parse_pattern(pattern, Budget())
        matcher = Matcher(Budget())

        ours = [text for text in texts if matcher.matches(regex, text)]
        assert ours == [text for text in texts if re.search(pattern, text)], pattern


def chain(length, link):
    definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": {**definitions, f"d{length}": INT}}


def nested(depth):
    schema = INT
    for _ in range(depth):
        schema = {"not": schema}
    return schema


REFUSALS = {
    "#/properties/a~1b/pattern: has a \\( that": obj(**{"a/b": text(pattern="(")}),
    "#/items/pattern: has a backreference": {"items": text(pattern=r"(a)\1")},
    "#/patternProperties/\\\\bx: has a word boundary": {"patternProperties": {r"\bx": INT}},
    "#/properties/a/\\$ref: .* nothing is fetched": obj(a={"$ref": "other.json"}),
    "#/\\$ref: leads back to itself": {"$ref": "#"},
    "#: refers to itself": {"anyOf": [{"$ref": "#"}, INT]},
    "#/properties/a/type: 'int' is not a type": obj(a={"type": "int"}),
    "#/required: must be an array": {"required": True},
    "#/minimum: must be a finite number": {"minimum": float("nan")},
    "#/properties/a: allows no value": obj("a", a=text(pattern="^a+$", format="date")),
    "#: allows no value": set_of(BOOL, minItems=3),
    "#/not: rules out values": {**INT, "not": {"multipleOf": 3}},
    "#/maxContains: is not supported": {"contains": INT, "maxContains": 2},
    "#/\\$defs/d200: is inside more than 200": chain(15_000, lambda ref: obj("a", a=ref)),
    "#/\\$defs/d51: is inside more than 50": chain(1_500, lambda ref: {"allOf": [ref, ref]}),
    "#(/not)+: is inside more than 50": nested(5_000),
    "#/allOf: .* more than 256 cases": {
        "allOf": [{"anyOf": [obj([f"a{i}"]), obj([f"b{i}"])]} for i in range(40)]
    },
    "#/pattern: the schema is too large": text(pattern="a?b?" * 100_000),
    "#: is not JSON": "{",
    "#: must be an object": "[]",
}


@pytest.mark.parametrize(("message", "schema"), REFUSALS.items(), ids=range(len(REFUSALS)))
def test_a_refusal_names_the_keyword(message, schema):
    with pytest.raises(SchemaError, match=f"^{message}"):
        json_rule(schema)


def tagged(count):
    return {"oneOf": [obj("k", k={"const": i}, v=INT) for i in range(count)]}


LARGE = {
    "aliases": (chain(15_000, lambda ref: ref), 1),
    "diamonds": (chain(40, lambda ref: {"allOf": [ref, ref]}), 1),
    "optional keys": (obj(**{f"key{i}": STR for i in range(2_000)}), {"key7": "", "key1999": ""}),
    "tagged union": (tagged(1_000), {"k": 999, "v": 1}),
    "titled constants": ({"oneOf": [{"const": f"c{i}"} for i in range(5_000)]}, "c4999"),
    "backtracking bait": ({"enum": ["a" * 99, "a" * 99 + "b"], "pattern": "^(a+)+$"}, "a" * 99),
}


@pytest.mark.parametrize(("schema", "value"), LARGE.values(), ids=LARGE)
def test_large_schemas_fit_the_limits(schema, value):
    assert admits(compiled(schema), value)
