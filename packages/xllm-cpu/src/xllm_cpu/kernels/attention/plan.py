"""A step's plan: where each token's keys are, and how the work is shared out.

A span is consecutive tokens that attend together: part of a prompt, or tokens of sequences that
have a common prefix. The latter is cascade attention, in which the prefix is read once for all.

Spans' blocks of keys, end to end, are cut into shares of about equal work. A task is one share for
one KV head. A span that is longer than a share is split by position, as in flash decoding.
"""

from typing import NamedTuple

from xllm_cpu.jit.compiler import function
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at
from xllm_cpu.launcher import Task

BLOCK = 256
"""The keys that have a softmax of their own. Blocks are fixed by position."""

# The columns of a token's row.
SLOT = 0
POSITION = 1
FIRST_PAGE = 2  # where its sequence starts in the plan's pages
SPAN = 3  # the tokens of the span that starts here, or 0
HAS_NEXT = 4  # 1 for all but the step's last token
PARTIALS = 5  # where its results for each block are kept if its span is split, or else WHOLE
LAST_KEY = 6  # the last position that it sees: its own, but in a bidirectional image
COLUMNS = 7
WHOLE = -1

# The columns of a share's row, which say where it starts.
START_ROW = 0
START_POSITION = 1

_READING_COST = 6  # reading a key from memory takes as long as so many queries spend on it


class Plan(NamedTuple):
    """A row for each token, the pages of all sequences end to end, and a row for each share."""

    rows: Pointer
    pages: Pointer
    shares: Pointer
    """One more row marks the end of the last."""


class Layout(NamedTuple):
    """What planning reads of a `BatchLayout`."""

    slots: Pointer
    positions: Pointer
    last_keys: Pointer
    query_starts: Pointer
    page_starts: Pointer
    sequences: int


class Sizes(NamedTuple):
    """What a plan is made for."""

    page_size: int
    window: int
    queries_per_token: int
    longest_span: int
    shares: int
    most_partials: int


@function
def share_block(token: Pointer, other: Pointer, pages: Pointer, page_size: int, block: int) -> bool:
    """Whether two tokens read the same keys in the block that starts at position `block`."""
    if token[FIRST_PAGE] == other[FIRST_PAGE]:
        return True
    last_position = block + BLOCK - 1
    if min(token[POSITION], other[POSITION]) < last_position:
        return False

    # A common last page is not enough: one of the two may have freed those before it.
    own_pages = pages + token[FIRST_PAGE]
    other_pages = pages + other[FIRST_PAGE]
    page = block // page_size
    end = (block + BLOCK) // page_size
    while page < end and own_pages[page] == other_pages[page]:
        page += 1
    return page == end


@function
def span_keys(span: Pointer, window: int) -> tuple[int, int]:
    """The positions that cover all that a span sees, from the start of a block."""
    earliest = span[POSITION]
    latest = span[LAST_KEY]
    for i in range(1, span[SPAN]):
        earliest = min(earliest, at(span, i)[POSITION])
        latest = max(latest, at(span, i)[LAST_KEY])
    return max(earliest + 1 - window, 0) // BLOCK * BLOCK, latest + 1


@function
def _fill_rows(plan: Plan, layout: Layout, sizes: Sizes, tokens: int) -> None:
    leader = plan.rows  # the first token of the span that is being filled
    for sequence in range(layout.sequences):
        for row in range(layout.query_starts[sequence], layout.query_starts[sequence + 1]):
            token = at(plan.rows, row)
            token[SLOT] = layout.slots[row]
            token[POSITION] = layout.positions[row]
            token[LAST_KEY] = layout.last_keys[row]
            token[FIRST_PAGE] = layout.page_starts[sequence]
            token[SPAN] = 0
            token[HAS_NEXT] = int(row + 1 < tokens)
            token[PARTIALS] = WHOLE

            is_full = leader[SPAN] >= sizes.longest_span
            if is_full or not share_block(leader, token, plan.pages, sizes.page_size, 0):
                leader = token
            leader[SPAN] += 1


@function
def _work(span: Pointer, sizes: Sizes, keys: int) -> int:
    return int(keys * (span[SPAN] * sizes.queries_per_token + _READING_COST))


@function
def _total_work(plan: Plan, sizes: Sizes, tokens: int) -> int:
    total = 0
    row = 0
    while row < tokens:
        span = at(plan.rows, row)
        start, end = span_keys(span, sizes.window)
        total += _work(span, sizes, end - start)
        row += span[SPAN]
    return total


@function
def _start_shares(plan: Plan, first: int, last: int, row: int, position: int) -> int:
    """Start these shares here, which leaves all but the last empty. Returns the next share."""
    for share in range(first, last + 1):
        at(plan.shares, share)[START_ROW] = row
        at(plan.shares, share)[START_POSITION] = position
    return max(first, last + 1)


@function
def _fill_shares(plan: Plan, sizes: Sizes, tokens: int) -> None:
    total = _total_work(plan, sizes, tokens)
    done = 0
    next_share = 0
    partials = 0
    row = 0

    while row < tokens:
        span = at(plan.rows, row)
        start, end = span_keys(span, sizes.window)
        work = _work(span, sizes, end - start)
        next_share = _start_shares(plan, next_share, done * sizes.shares // total, row, 0)

        blocks = (end - 1) // BLOCK + 1
        has_room = partials + blocks * span[SPAN] <= sizes.most_partials
        if work * sizes.shares > total and end - start > BLOCK and has_room:
            for i in range(span[SPAN]):
                at(span, i)[PARTIALS] = partials
                partials += blocks
            for block in range(start + BLOCK, end, BLOCK):
                share = (done + _work(span, sizes, block - start)) * sizes.shares // total
                next_share = _start_shares(plan, next_share, share, row, block)

        done += work
        row += span[SPAN]
    _start_shares(plan, next_share, sizes.shares, tokens, 0)


def fill_plan(task: Task, plan: Plan, layout: Layout, sizes: Sizes) -> None:
    tokens = layout.query_starts[layout.sequences]
    _fill_rows(plan, layout, sizes, tokens)
    _fill_shares(plan, sizes, tokens)
