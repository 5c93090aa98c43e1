"""Who runs and who waits, and whose turn it is among the callers of one priority."""

import heapq
import itertools
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from operator import attrgetter, itemgetter

from xllm.engine.beams import BeamSearch
from xllm.engine.messages import Request
from xllm.engine.sequence import Sequence

BULK_ABOVE = 8
"""A job with more sequences than this is bulk work, whose single tokens nobody is waiting for."""

_MOST_OVERTAKES = 64
_STEPS_PER_OLDEST_TURN = 8  # one step in so many ignores deadlines; it must be an even number


class Choices:
    """The unfinished choices of one request. Each becomes a sequence only when its turn is next."""

    def __init__(self, request: Request, job: "Job") -> None:
        self.request = request
        self.job = job
        self.search = BeamSearch(request) if request.params.beam_width else None
        self.unstarted = 1 if self.search else request.params.n
        self._numbers = itertools.count()
        self.sequences: dict[int, Sequence] = {}

    def start_next(self) -> Sequence:
        self.unstarted -= 1
        return self.new_sequence()

    def new_sequence(self) -> Sequence:
        choice = next(self._numbers)
        self.sequences[choice] = Sequence(self.request, choice, self.job)
        return self.sequences[choice]


class Job:
    """What one call submitted at one priority. Jobs are what shares the engine fairly."""

    def __init__(self, requests: list[Request], queue: "Queue", arrival: float) -> None:
        self.queue = queue
        self.arrival = arrival
        self.is_bulk = sum(request.params.num_sequences for request in requests) > BULK_ABOVE
        self.admissions = 0
        self.mask_seconds: float | None = None
        """What the latest grammar mask of any of its sequences took."""
        self.running: dict[Sequence, None] = {}
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        """Its preempted sequences, and then the next new one. The first of them is in the line."""
        self.unstarted = OrderedDict((request.id, Choices(request, self)) for request in requests)
        self.unfinished = sum(choices.unstarted for choices in self.unstarted.values())


class Queue:
    """The jobs of one priority.

    Each job has only its next sequence in the line for admission. A bulk job goes to the end of
    the line after each, so that jobs take turns. A small one stays together, since its choices
    share their prompt's pages.
    """

    def __init__(self, *, offline: bool) -> None:
        self.offline = offline
        self.jobs = 0
        self.running: dict[Sequence, None] = {}
        """In order of admission."""
        self.line: OrderedDict[Sequence, None] = OrderedDict()
        self._wide_jobs: set[Job] = set()  # unfinished, and submitted with several sequences
        self._tickets = itertools.count()
        self._turn = 0  # counts the steps that several jobs have competed for
        self._in_order = True  # whether this step's prompts go by arrival
        self._blocked: Sequence | None = None  # had its turn in order of arrival, but no room
        self._overtakes = 0

    def add(self, job: Job) -> None:
        self.jobs += 1
        if job.unfinished > 1:
            self._wide_jobs.add(job)
        self._line_up(job)

    def admit(self, sequence: Sequence) -> Sequence | None:
        """Move a sequence from the line to those running. Returns its job's next, if any."""
        job = sequence.job
        if self._blocked not in (None, sequence):
            self._overtakes += 1
        self._leave_line(sequence)
        del job.waiting[sequence]
        self.running[sequence] = None
        job.running[sequence] = None
        job.admissions += 1
        return self._line_up(job, ticket=None if job.is_bulk else sequence.ticket)

    def requeue(self, sequence: Sequence) -> None:
        """Make a running sequence its job's next."""
        del self.running[sequence]
        del sequence.job.running[sequence]
        self._put_first(sequence)

    def add_beam(self, sequence: Sequence) -> None:
        """Make a new sequence its job's next, so that searches under way go before new ones."""
        job = sequence.job
        self.jobs += not job.unfinished
        job.unfinished += 1
        self._wide_jobs.add(job)
        self._put_first(sequence)

    def remove(self, sequence: Sequence) -> None:
        job = sequence.job
        self.running.pop(sequence, None)
        job.running.pop(sequence, None)
        job.waiting.pop(sequence, None)
        self._count_finished(job, 1)
        if sequence in self.line:
            self._leave_line(sequence)
            self._line_up(job)

    def remove_unstarted(self, choices: Choices) -> None:
        if choices.unstarted:
            del choices.job.unstarted[choices.request.id]
            self._count_finished(choices.job, choices.unstarted)
            choices.unstarted = 0

    def prefill_order(
        self, prefilling: list[Sequence], most: int, urgent: list[Sequence]
    ) -> deque[Sequence]:
        """The prompts under way and up to `most` of the line, in the order for this step.

        Steps alternate between order of arrival, so that none starves, and least work first, so
        that a short prompt need not wait for a long one. For prompts of one length the two agree.
        Splitting each step instead would have prompts with a common prefix all compute it.

        The `urgent` go before both, except in a few steps, which are the oldest prompt's turn.
        """
        self._turn = self._turn + 1 if self.jobs > 1 else 0
        shortest_first = self._turn % 2 == 1
        if self._turn % _STEPS_PER_OLDEST_TURN == 0:
            urgent = []
        self._in_order = not (shortest_first or urgent)

        key = attrgetter("backlog" if shortest_first else "ticket")
        candidates = [*prefilling, *itertools.islice(self.line, most)]
        if self._blocked and self._blocked not in candidates:
            candidates.append(self._blocked)
        candidates.sort(key=key)
        return deque(dict.fromkeys(urgent + candidates) if urgent else candidates)

    def has_turn(self, sequence: Sequence) -> bool:
        """Whether it is in the line, and may overtake those before it."""
        if sequence not in self.line:
            return False
        first = next(iter(self.line))
        if first.was_preempted and not self._gives_way(first.job):
            return sequence is first  # others would evict the pages that it still has in the cache
        return self._overtakes < _MOST_OVERTAKES or sequence is self._blocked

    def found_no_room(self, sequence: Sequence) -> None:
        """A job that gives way loses its turn. Another can be overtaken only so often."""
        if self._gives_way(sequence.job):
            self._leave_line(sequence)
            self._line_up(sequence.job)
        elif self._blocked is None and self._in_order:
            self._blocked = sequence

    def next_victim(self) -> Sequence:
        """The latest sequence of the bulk job that runs the most, or else the latest of all."""

        def excess(sequence: Sequence) -> int:
            return len(sequence.job.running) - 1 if sequence.job.is_bulk else 0

        return max(reversed(self.running), key=excess)

    def surplus(self, newcomer: Job) -> Iterator[Sequence]:
        """The running sequences that must make room for a job, those of the largest jobs first.

        Only a job's first `BULK_ABOVE` sequences are owed that, which bounds the work that is lost.
        A job that gives way keeps at least as many as the newcomer gets.
        """
        if newcomer.admissions >= BULK_ABOVE or not self._wide_jobs:
            return
        kept = len(newcomer.running) + 1
        jobs = dict.fromkeys(each.job for each in self.running if len(each.job.running) > kept)
        latest_first = [
            reversed(list(enumerate(job.running))[kept:]) for job in jobs if self._gives_way(job)
        ]
        for _, sequence in heapq.merge(*latest_first, key=itemgetter(0), reverse=True):
            yield sequence

    def _gives_way(self, job: Job) -> bool:
        """Whether a job is being served, and is bulk or has the engine to itself."""
        return bool(job.running) and (job.is_bulk or len(job.running) == len(self.running))

    def _put_first(self, sequence: Sequence) -> None:
        """It keeps its turn, unless the job gives way."""
        job = sequence.job
        if job.waiting:
            self._leave_line(next(iter(job.waiting)))
        job.waiting[sequence] = None
        job.waiting.move_to_end(sequence, last=False)
        self._line_up(job, ticket=None if self._gives_way(job) else sequence.ticket)

    def _line_up(self, job: Job, ticket: int | None = None) -> Sequence | None:
        """Put a job's next sequence at the end of the line, or with an old ticket at its head."""
        if not job.waiting:
            if not job.unstarted:
                return None
            choices = next(iter(job.unstarted.values()))
            job.waiting[choices.start_next()] = None
            if not choices.unstarted:
                del job.unstarted[choices.request.id]

        sequence = next(iter(job.waiting))
        sequence.ticket = next(self._tickets) if ticket is None else ticket
        sequence.estimate_backlog()
        self.line[sequence] = None
        self.line.move_to_end(sequence, last=ticket is None)
        return sequence

    def _leave_line(self, sequence: Sequence) -> None:
        del self.line[sequence]
        if sequence is self._blocked:
            self._blocked = None
            self._overtakes = 0

    def _count_finished(self, job: Job, count: int) -> None:
        job.unfinished -= count
        if not job.unfinished:
            self.jobs -= 1
            self._wide_jobs.discard(job)


def round_robin(sequences: list[Sequence]) -> list[Sequence]:
    """One sequence of each job, then a second of each, and so on. Those left out longest lead."""
    taken: Counter[Job] = Counter()
    rounds = {}
    for sequence in sorted(sequences, key=attrgetter("last_step")):
        rounds[sequence] = taken[sequence.job]
        taken[sequence.job] += 1
    return sorted(rounds, key=rounds.__getitem__)
