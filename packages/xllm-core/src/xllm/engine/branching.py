"""Which sequence each beam of the next round gets, so that little is computed twice.

No backend copies pages. Beams share their full pages through the prefix cache, and each has its
own last page, which it must fill itself.
"""

from collections import defaultdict
from collections.abc import Iterator

from xllm.engine.beams import Branch
from xllm.engine.sequence import Sequence


def heirs(
    branches: list[Branch], resting: list[Sequence], page_size: int
) -> dict[int, tuple[Sequence, int]]:
    """By a branch's index: the sequence that it takes over, and how many of its tokens stay.

    A parent goes on as its best branch. The other branches take the beams that have dropped out,
    if they differ from those in the last page only.
    """
    spare = dict.fromkeys(resting)
    taken = {}
    for index, (parent, *_) in enumerate(branches):
        if parent in spare:
            del spare[parent]
            taken[index] = parent, len(parent.tokens)

    by_prefix = defaultdict(list)
    for sequence in spare:
        if sequence.state is None:  # a recurrent state cannot be cut back
            for prefix, length in _prefixes(sequence, page_size):
                by_prefix[prefix].append((sequence, length))

    for index, (parent, *_) in enumerate(branches):
        if index in taken or not spare:
            continue
        alike = (each for prefix, _ in _prefixes(parent, page_size) for each in by_prefix[prefix])
        if heir := next((each for each in alike if each[0] in spare), None):
            del spare[heir[0]]
            taken[index] = heir
    return taken


def _prefixes(sequence: Sequence, page_size: int) -> Iterator[tuple[bytes, int]]:
    """Its output up to each length within its last page, the longest first."""
    start = len(sequence.request.prompt)
    end = len(sequence.tokens)
    shortest = max(end // page_size * page_size, start)
    for length in reversed(range(shortest, end + 1)):
        yield sequence.tokens[start:length].tobytes(), length
