"""A step's plan: where each token's keys are, and which tokens one task attends for.

A task takes a span of consecutive tokens: part of a prompt, or tokens of sequences that have a
common prefix. The latter is cascade attention, in which the prefix is read once for all of them.
"""

from typing import NamedTuple

from xllm_cpu.jit.compiler import function
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at
from xllm_cpu.launcher import Task

BLOCK = 256
"""The keys between two updates of the online softmax. Blocks are fixed by position."""

# The columns of a token's row.
SLOT = 0
POSITION = 1
FIRST_PAGE = 2  # where its sequence starts in the plan's pages
SPAN = 3  # the tokens of the task that starts here, or 0
HAS_NEXT = 4  # 1 for all but the step's last token
COLUMNS = 5


class Plan(NamedTuple):
    """A row for each token, and the pages of all sequences end to end."""

    rows: Pointer
    pages: Pointer


class Layout(NamedTuple):
    """What planning reads of a `BatchLayout`."""

    slots: Pointer
    positions: Pointer
    query_starts: Pointer
    page_starts: Pointer
    sequences: int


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


def fill_plan(
    task: Task, plan: Plan, layout: Layout, page_size: int, longest_span: int, longest_cascade: int
) -> None:
    tokens = layout.query_starts[layout.sequences]
    leader = plan.rows  # the first token of the span that is being filled

    for sequence in range(layout.sequences):
        for row in range(layout.query_starts[sequence], layout.query_starts[sequence + 1]):
            token = at(plan.rows, row)
            token[SLOT] = layout.slots[row]
            token[POSITION] = layout.positions[row]
            token[FIRST_PAGE] = layout.page_starts[sequence]
            token[SPAN] = 0
            token[HAS_NEXT] = int(row + 1 < tokens)

            same_sequence = token[FIRST_PAGE] == leader[FIRST_PAGE]
            is_full = leader[SPAN] >= (longest_span if same_sequence else longest_cascade)
            if is_full or not share_block(leader, token, plan.pages, page_size, 0):
                leader = token
            leader[SPAN] += 1
