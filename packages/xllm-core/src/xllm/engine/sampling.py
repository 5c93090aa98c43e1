"""From a request's parameters and a sequence's history to the rows of a `SampleBatch`."""

import copy
import hashlib
import math
import struct
import time
from array import array
from collections import Counter

import numpy as np
from attrs import define, evolve, field

from xllm.backend import SampleBatch
from xllm.engine.bad_words import bad_words
from xllm.engine.messages import Constraint, Request
from xllm.errors import GenerationError

ROW_COLUMNS = ("forced", "logprobs", "temperature", "top_k", "top_p", "min_p", "mask_rows")
"""The fields of a `SampleBatch` that have one number for each row."""

_GREEDY_BELOW = 1e-5
_POSITION_STEP = 0xD1B54A32D192ED03  # changes both halves of a key
_KEY_MASK = 2**64 - 1
_pack_row = struct.Struct("=iififfQ").pack  # the numbers of a `SampleRow`, as eight 32-bit words


class Edits:
    """Changes to single logits. They are updated token by token, so a step only copies them."""

    def __init__(self) -> None:
        self.tokens = array("i")
        self.scales = array("f")
        self.shifts = array("f")
        self._indices: dict[int, int] = {}

    def set(self, token: int, scale: float, shift: float) -> None:
        index = self._indices.setdefault(token, len(self.tokens))
        if index == len(self.tokens):
            self.tokens.append(token)
            self.scales.append(scale)
            self.shifts.append(shift)
        else:
            self.scales[index] = scale
            self.shifts[index] = shift

    def copy(self) -> "Edits":
        other = Edits()
        other.tokens = self.tokens[:]
        other.scales = self.scales[:]
        other.shifts = self.shifts[:]
        other._indices = self._indices.copy()
        return other


_NO_EDITS = Edits()


@define
class SampleRow:
    """One row of a `SampleBatch`, which explains the fields."""

    forced: int
    logprobs: int
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    key: int = 0
    edits: Edits = field(default=_NO_EDITS, repr=False)
    mask: bytes | None = field(default=None, repr=False)


class SamplingState:
    """One choice's noise, penalties and grammar.

    The noise depends on the seed, the choice, the position and the token id alone.
    """

    def __init__(self, request: Request, choice: int) -> None:
        params = request.params
        temperature = params.temperature or 0.0
        self._request = request
        self._settings = (
            -1 if params.logprobs is None else params.logprobs,
            temperature if temperature >= _GREEDY_BELOW else 0.0,
            max(params.top_k or 0, 0),
            max(params.top_p or 0.0, 1e-9),
            params.min_p or 0.0,
        )
        digest = hashlib.sha256(f"{request.seed}/{choice}".encode()).digest()
        self._key = int.from_bytes(digest[:8], "little")
        self.has_penalties = bool(
            params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        )
        self._generated = 0
        self._bad_words = bad_words(request.bad_words) if request.bad_words else None
        self._recent: tuple[int, ...] = ()
        """As many of the last tokens as a bad word can have."""
        self._ruled_out: frozenset[int] = frozenset()
        self.mask_seconds = 0.0
        """What the grammar took for the latest token."""

        # Built on first use, so that choices which wait hold no copies.
        self._edits: Edits | None = None
        self._constraint: Constraint | None = None

    def row(self) -> SampleRow:
        """How to sample the next token."""
        key = (self._key + self._generated * _POSITION_STEP) & _KEY_MASK
        edits = self._edits or self._start()
        mask = self._constraint.mask if self._constraint else None
        logprobs, temperature, top_k, top_p, min_p = self._settings
        return SampleRow(-1, logprobs, temperature, top_k, top_p, min_p, key, edits, mask)

    def accept(self, token: int) -> None:
        self._generated += 1
        if self._constraint:
            started = time.thread_time()
            self._constraint.advance(token)
            self.mask_seconds = time.thread_time() - started
        if self.has_penalties:
            self._counts[token] += 1
            self._update(token)
        if self._bad_words:
            self._recent = (*self._recent, token)[-self._bad_words.longest :]
            self._rule_out(self._bad_words.ruled_out(self._recent))
        if self._generated == self._request.params.min_tokens:
            for stop in self._request.stop_tokens:
                self._update(stop)

    def after(self, token: int) -> "SamplingState | None":
        """What this state would become, or `None` if the token is ruled out or ends the choice."""
        if token in self._request.stop_tokens:
            return None
        if self._constraint and not _allows(self._constraint.mask, token):
            return None
        other = self.fork()
        try:
            other.accept(token)
        except GenerationError:
            return None
        return other

    def fork(self) -> "SamplingState":
        other = copy.copy(self)
        edits_change = self.has_penalties or self._bad_words or self._request.params.min_tokens
        if self._edits and edits_change:
            other._edits = self._edits.copy()
            other._counts = self._counts.copy()
        if self._constraint:
            other._constraint = self._constraint.fork()
        return other

    def _start(self) -> Edits:
        request = self._request
        params = request.params
        self._edits = Edits()
        self._constraint = request.constraint and request.constraint.fork()

        repeated = request.prompt if params.repetition_penalty != 1 else ()
        self._counts = Counter(dict.fromkeys(repeated, 0))
        too_early = request.stop_tokens if params.min_tokens else ()
        for token in {*self._counts, *(params.logit_bias or ()), *too_early}:
            self._update(token)
        if self._bad_words:
            self._rule_out(self._bad_words.ruled_out(()))
        return self._edits

    def _rule_out(self, tokens: frozenset[int]) -> None:
        changed = self._ruled_out ^ tokens
        self._ruled_out = tokens
        for token in changed:
            self._update(token)

    def _update(self, token: int) -> None:
        assert self._edits is not None
        params = self._request.params
        count = self._counts[token]
        scale = (params.repetition_penalty or 1.0) if token in self._counts else 1.0
        shift = (params.logit_bias or {}).get(token, 0.0)
        shift -= params.frequency_penalty * count + params.presence_penalty * (count > 0)
        is_too_early = self._generated < params.min_tokens and token in self._request.stop_tokens
        if is_too_early or token in self._ruled_out:
            shift = -math.inf
        self._edits.set(token, scale, shift)


def _allows(mask: bytes | None, token: int) -> bool:
    byte, bit = divmod(token, 8)
    return mask is None or bool(mask[byte] & (1 << bit))


def sample_batch(rows: list[SampleRow]) -> SampleBatch:
    """The rows as columns."""
    packed = [
        _pack_row(r.forced, r.logprobs, r.temperature, r.top_k, r.top_p, r.min_p, r.key)
        for r in rows
    ]
    words = np.frombuffer(b"".join(packed), np.int32).reshape(len(rows), -1)
    forced, logprobs, temperature, top_k, top_p, min_p = words[:, :-2].T.copy()

    edit_counts = np.zeros(len(rows) + 1, np.int32)
    mask_rows = np.full(len(rows), -1, np.int32)
    edits = []
    masks: list[bytes] = []
    for index, row in enumerate(rows):
        if row.edits.tokens:
            edit_counts[index + 1] = len(row.edits.tokens)
            edits.append(row.edits)
        if row.mask:
            mask_rows[index] = len(masks)
            masks.append(row.mask)

    return SampleBatch(
        forced=forced,
        logprobs=logprobs,
        temperature=temperature.view(np.float32),
        top_k=top_k,
        top_p=top_p.view(np.float32),
        min_p=min_p.view(np.float32),
        key=words[:, -2:].copy(),
        edit_starts=edit_counts.cumsum(dtype=np.int32),
        edit_tokens=np.frombuffer(b"".join([each.tokens for each in edits]), np.int32),
        edit_scales=np.frombuffer(b"".join([each.scales for each in edits]), np.float32),
        edit_shifts=np.frombuffer(b"".join([each.shifts for each in edits]), np.float32),
        mask_rows=mask_rows,
        masks=np.frombuffer(b"".join(masks), np.int32).reshape(len(masks), -1 if masks else 1),
    )


def look_ahead(batch: SampleBatch, rows: list[int], distances: list[int]) -> SampleBatch:
    """How to sample the tokens that come so many positions after those of these rows.

    Their noise is exact. Their penalties are as they are now, and only the next token has a mask.
    """
    batch = _take_rows(batch, rows)
    offsets = np.array([(each * _POSITION_STEP) & _KEY_MASK for each in distances], np.uint64)
    keys = batch.key.view(np.uint64) + offsets[:, None]
    mask_rows = batch.mask_rows
    if len(batch.masks):
        mask_rows = np.where(distances, np.int32(-1), mask_rows)
    return evolve(batch, key=keys.view(np.int32), mask_rows=mask_rows)


def _take_rows(batch: SampleBatch, rows: list[int]) -> SampleBatch:
    if rows == list(range(len(batch.forced))):
        return batch

    chosen = np.array(rows)
    old_starts = batch.edit_starts[chosen]
    edit_counts = batch.edit_starts[chosen + 1] - old_starts
    edit_starts = np.zeros(len(rows) + 1, np.int32)
    edit_starts[1:] = edit_counts.cumsum()
    edits = np.arange(edit_starts[-1]) + (old_starts - edit_starts[:-1]).repeat(edit_counts)

    return SampleBatch(
        **{name: getattr(batch, name)[chosen] for name in ROW_COLUMNS},
        key=batch.key[chosen],
        edit_starts=edit_starts,
        edit_tokens=batch.edit_tokens[edits],
        edit_scales=batch.edit_scales[edits],
        edit_shifts=batch.edit_shifts[edits],
        masks=batch.masks,
    )


def padded(batch: SampleBatch, rows: int) -> SampleBatch:
    """With more rows, which repeat the last one but for its edits."""
    padding = (0, rows - len(batch.forced))
    columns = {name: np.pad(getattr(batch, name), padding, "edge") for name in ROW_COLUMNS}
    return evolve(
        batch,
        key=np.pad(batch.key, (padding, (0, 0))),
        edit_starts=np.pad(batch.edit_starts, padding, "edge"),
        **columns,
    )
