"""The scheduler, which decides what each step computes.

There is no prefill or decode phase. A step's token budget goes to one priority after another, and
within a priority it is shared between the jobs: their next tokens, and chunks of their prompts.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

from attrs import Factory, define, evolve, frozen

from xllm.engine.beams import Branch
from xllm.engine.branching import heirs
from xllm.engine.cache.layout import CacheLayout
from xllm.engine.cache.manager import CacheManager, PageCounts
from xllm.engine.deadlines import Deadlines
from xllm.engine.mask_budget import MaskBudget
from xllm.engine.messages import Request
from xllm.engine.queues import Choices, Job, Queue, round_robin
from xllm.engine.sequence import Sequence
from xllm.params import PRIORITIES

_OFFLINE_SHARE = 16  # beside online work, offline work gets at most this part of the budget


class Chunk(NamedTuple):
    """The tokens of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int


@frozen(kw_only=True)
class Policy:
    """The limits of a step."""

    page_size: int
    max_tokens: int
    max_sequences: int
    max_chunk: int | None
    """`None` never splits a prompt: one that exceeds the budget is the only prompt of its step."""
    prefix_cache: bool
    max_prompt_beside_streams: int
    """While replies stream: the prompt tokens in a step, and likewise bulk jobs' next tokens."""
    deadlines: bool = False
    """Whether to heed the requests' deadlines, within each priority."""


@define
class _Step:
    """The step that is being scheduled."""

    number: int
    budget: int
    prompt_budget: int
    masks: MaskBudget = Factory(MaskBudget)
    chunks: list[Chunk] = Factory(list)
    admitting: bool = True
    """False once a sequence has found no room, which later ones must not take from it."""
    has_stream: bool = False
    """Whether a job that is not bulk runs, at the priorities scheduled so far."""


class Scheduler:
    """Continuous batching with priorities, chunked prefill, prefix caching and preemption."""

    def __init__(
        self, layout: CacheLayout, policy: Policy, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.policy = policy
        self.queues = {
            (offline, level): Queue(offline=offline)
            for offline in (False, True)
            for level in sorted(PRIORITIES.values())
        }
        """By priority, the highest first."""
        self.requests: dict[str, Choices] = {}
        """Those that are unfinished."""
        self.preempted: set[Sequence] = set()
        self.preemptions = 0
        self.out_of_memory: list[Sequence] = []
        """Sequences that the machine has no memory for even alone. The engine must fail them."""
        self._unfinished = 0
        self._step = _Step(0, 0, 0)
        self.cache = CacheManager(
            layout,
            policy.page_size,
            prefix_cache=policy.prefix_cache,
            chunked_prefill=policy.max_chunk is not None,
            running=[queue.running for queue in self.queues.values()],
        )
        self._clock = clock
        self._deadlines = Deadlines(clock, self.cache.uncached) if policy.deadlines else None

    @property
    def running(self) -> int:
        return sum(len(queue.running) for queue in self.queues.values())

    @property
    def waiting(self) -> int:
        return self._unfinished - self.running

    def add(self, *requests: Request) -> None:
        """Queue the requests of one call, which get one share of the engine between them."""
        if self._deadlines and not self.requests:
            self._deadlines.forget_step()
        by_queue = defaultdict(list)
        for request in requests:
            if request.params.beam_width and not self.policy.prefix_cache:
                # Its beams share pages all the same, but with no other request.
                request = evolve(request, params=evolve(request.params, cache_salt=request.id))
            priority = request.params.offline, PRIORITIES[request.params.priority]
            by_queue[self.queues[priority]].append(request)

        for queue, own in by_queue.items():
            job = Job(own, queue, self._clock())
            self.requests.update(job.unstarted)
            self._unfinished += job.unfinished
            queue.add(job)

    def finish(self, request_id: str, choice: int | None = None) -> None:
        """End a request, or one choice that has started. What has ended already is left alone."""
        choices = self.requests.get(request_id)
        if choices is None:
            return
        queue = choices.job.queue
        if choice is None:
            self._unfinished -= choices.unstarted
            queue.remove_unstarted(choices)

        for index in list(choices.sequences) if choice is None else [choice]:
            if sequence := choices.sequences.get(index):
                sequence.finished = True
                self._remove(sequence)
        if not choices.sequences and not choices.unstarted:
            del self.requests[request_id]

    def branch(self, choices: Choices, branches: list[Branch]) -> list[Sequence]:
        """Start the next round of a beam search. Returns the sequence of each branch."""
        resting = list(choices.sequences.values())
        taken = heirs(branches, resting, self.policy.page_size)
        sequences: dict[Sequence, None] = {}

        # The worst first, since a parent must stay as it is until its best branch takes it over.
        for index, (parent, token, sampling, _) in reversed(list(enumerate(branches))):
            sequence, kept = taken.get(index) or (choices.new_sequence(), 0)
            sequence.branch_from(parent, token, sampling)
            sequence.computed = kept
            sequences[sequence] = None
            if not kept:
                sequence.ticket = parent.ticket
                choices.job.queue.add_beam(sequence)
                self._unfinished += 1

        for sequence in resting:
            if sequence not in sequences:
                self._remove(sequence)
        return list(reversed(sequences))

    def schedule(self) -> list[Chunk]:
        """The next step. It must be run, since the prefix cache has its pages from now on."""
        self.cache.slide_windows()
        if self._deadlines:
            self._deadlines.start_step()
        queues = [queue for queue in self.queues.values() if queue.jobs]
        step = _Step(self._step.number + 1, self.policy.max_tokens, self._prompt_budget(queues))
        self._step = step

        for queue in queues:
            if not queue.offline:
                self._schedule_queue(queue)
        if step.chunks:
            step.budget = min(step.budget, self.policy.max_tokens // _OFFLINE_SHARE)
        for queue in queues:
            if queue.offline:
                self._schedule_queue(queue)
        return step.chunks

    def reserve(self, sequence: Sequence, count: int) -> int:
        """Make room for up to so many draft tokens, without preempting. Returns how many fit."""
        return self.cache.reserve(sequence, count)

    def _prompt_budget(self, queues: list[Queue]) -> int:
        """Small while an online reply is under way, unless a bulk job has the engine to itself."""
        online = chain.from_iterable(queue.running for queue in queues if not queue.offline)
        replying = next((sequence for sequence in online if sequence.generated), None)
        if replying is None:
            return self.policy.max_tokens
        if replying.job.is_bulk and sum(queue.jobs for queue in queues) == 1:
            return self.policy.max_tokens
        return self.policy.max_prompt_beside_streams

    def _schedule_queue(self, queue: Queue) -> None:
        """Decoding has first call on the budget, but is scheduled last: prefill may preempt it."""
        step = self._step
        if step.budget <= 0:
            return
        decoding, prefilling = self._split_running(queue)
        if self._deadlines:
            step.prompt_budget = self._deadlines.prompt_budget(decoding, step.prompt_budget)
        held_back = set(step.masks.take(decoding))
        if held_back:
            decoding = [sequence for sequence in decoding if sequence not in held_back]

        for_decoding = step.budget
        if queue.jobs > 1 and (prefilling or queue.line):
            for_decoding -= min(self.policy.max_prompt_beside_streams, step.budget // 2)
        width = self._decode_width(queue, decoding)
        for_decoding = min(for_decoding, width)
        if for_decoding < len(decoding):
            decoding = round_robin(decoding)
            held_back.update(decoding[for_decoding:])

        step.budget -= for_decoding
        prompts = self._prefill(queue, prefilling, {sequence.job for sequence in held_back})
        left_over = max(step.budget, 0)
        step.budget += for_decoding

        self._decode(decoding[: min(width, for_decoding + left_over)])
        step.chunks += prompts

    def _split_running(self, queue: Queue) -> tuple[list[Sequence], list[Sequence]]:
        """Those with one token to compute and those with more. Each gets room for the next."""
        preemptions = self.preemptions
        decoding = []
        prefilling = []
        for sequence in list(queue.running):
            pending = sequence.pending
            if pending == 1:
                decoding.append(sequence)
            elif pending:
                prefilling.append(sequence)
                self._add_pages_for_image(sequence)
            if sequence.computed == sequence.capacity and pending:
                self._add_page(sequence)

        if self.preemptions > preemptions:
            decoding = [sequence for sequence in decoding if sequence.capacity]
            prefilling = [sequence for sequence in prefilling if sequence.capacity]
        return decoding, prefilling

    def _add_page(self, sequence: Sequence) -> None:
        """If none is free, preempt from the lowest priority up, perhaps this very sequence."""
        while sequence.capacity and not self.cache.add_page(sequence):
            lowest = next(queue for queue in reversed(self.queues.values()) if queue.running)
            self._preempt(lowest.next_victim())

    def _add_pages_for_image(self, sequence: Sequence) -> None:
        """A bidirectional image that is next in a prompt needs all its pages at once."""
        image = sequence.image_cut_at(sequence.computed + 1)
        while image and 0 < sequence.capacity < image.stop:
            self._add_page(sequence)

    def _decode_width(self, queue: Queue, decoding: list[Sequence]) -> int:
        """How many sequences may decode. Bulk jobs must not make a step long beside a stream."""
        step = self._step
        step.has_stream = step.has_stream or not all(each.job.is_bulk for each in queue.running)
        allowance = self.policy.max_prompt_beside_streams
        if not step.has_stream or len(decoding) <= allowance:
            return len(decoding)
        bulk = len([sequence for sequence in decoding if sequence.job.is_bulk])
        return len(decoding) - max(bulk - allowance, 0)

    def _decode(self, sequences: list[Sequence]) -> None:
        number = self._step.number
        page_size = self.policy.page_size
        chunks = []
        for sequence in sequences:
            if not sequence.capacity or sequence.last_step == number:
                continue  # preempted for a newcomer
            start = sequence.computed
            end = start + 1
            chunks.append(Chunk(sequence, start, end))
            sequence.computed = end
            sequence.last_step = number
            if end // page_size > sequence.published:
                self.cache.commit(sequence)

        self._step.chunks += chunks
        self._step.budget -= len(chunks)

    def _prefill(
        self, queue: Queue, prefilling: list[Sequence], saturated: set[Job]
    ) -> list[Chunk]:
        """Go on with prompts and admit new ones, but not for jobs whose decoding is held back."""
        step = self._step
        chunks: list[Chunk] = []
        urgent = self._deadlines.urgent([*prefilling, *queue.line]) if self._deadlines else []
        candidates = queue.prefill_order(prefilling, self.policy.max_sequences, urgent)
        while candidates and step.budget > 0 and step.prompt_budget > 0:
            sequence = candidates.popleft()
            if sequence in queue.running:
                if sequence.last_step == step.number:
                    continue
                # On every step, so that prompts which start alike share the work.
                self.cache.match_prefix(sequence)
            elif sequence.job in saturated or not self._may_admit(sequence):
                continue
            elif self._allocate_prompt(sequence, is_first=not (chunks or step.chunks)):
                self.preempted.discard(sequence)
                if successor := queue.admit(sequence):
                    candidates.insert(len(candidates) if sequence.job.is_bulk else 0, successor)
            else:
                step.admitting = False
                candidates = deque(each for each in candidates if each.capacity)
                continue
            chunks += self._take_chunk(sequence)
        return chunks

    def _may_admit(self, sequence: Sequence) -> bool:
        step = self._step
        has_turn = step.admitting and sequence.job.queue.has_turn(sequence)
        return has_turn and step.masks.admits(sequence)

    def _take_chunk(self, sequence: Sequence) -> list[Chunk]:
        """As much of a prompt as the budget and the pages allow, which may be nothing."""
        step = self._step
        count = sequence.pending
        if self.policy.max_chunk is not None:
            count = min(count, self.policy.max_chunk, step.budget, step.prompt_budget)
        count = self._with_whole_images(sequence, self.cache.reserve(sequence, count))
        if not count:
            return []
        step.budget -= count
        step.prompt_budget -= count
        if self._deadlines:
            self._deadlines.count_prompt_tokens(count)

        sequence.computed += count
        sequence.last_step = step.number
        sequence.estimate_backlog()
        self.cache.commit(sequence)
        return [Chunk(sequence, sequence.computed - count, sequence.computed)]

    def _with_whole_images(self, sequence: Sequence, count: int) -> int:
        """A chunk stops before a bidirectional image that it would split, or else takes it all.

        For that it may pass every limit but the step's budget.
        """
        image = sequence.image_cut_at(sequence.computed + count)
        if image is None:
            return count
        if image.start > sequence.computed:
            return image.start - sequence.computed

        count = image.stop - sequence.computed
        if count > self._step.budget:
            self._step.admitting = False  # or newcomers might keep the budget short for ever
            return 0
        return count if self.cache.reserve(sequence, count) == count else 0

    def _allocate_prompt(self, sequence: Sequence, *, is_first: bool) -> bool:
        """Give a waiting sequence its pages, if it can start in this step."""
        self.cache.match_prefix(sequence)
        pending = sequence.pending
        is_too_long = self.policy.max_chunk is None and pending > self._step.budget
        if not pending or (is_too_long and not is_first) or self.cache.should_wait(sequence):
            self.cache.free(sequence)
            return False

        # Filling the pool to the brim would only have the latest sequences preempted again.
        watermark = len(sequence.job.running) // 2 if sequence.job.is_bulk else 0
        victims = self._choose_victims(sequence, self.cache.shortage(sequence, watermark))
        if victims is None:
            self.cache.free(sequence)
            queue = sequence.job.queue
            queue.found_no_room(sequence)
            if not self.running:
                self.out_of_memory.append(sequence)
            for beam in [each for each in queue.running if self._is_resting(each)]:
                self._remove(beam)  # its round may be waiting for this very sequence
            return False

        for victim in victims:
            self._preempt(victim)
        self.cache.allocate(sequence)
        return True

    def _choose_victims(self, newcomer: Sequence, pages: PageCounts) -> list[Sequence] | None:
        """Whom to preempt for a seat and so many pages. `None` if that would not be enough."""
        needs_seat = self.running >= self.policy.max_sequences
        if not pages and not needs_seat:
            return []
        return self.cache.enough_to_free(list(self._preemptible(newcomer)), pages)

    def _preemptible(self, newcomer: Sequence) -> Iterator[Sequence]:
        """All of the lower priorities, and then what other jobs have beyond their share."""
        own = newcomer.job.queue
        for queue in reversed(self.queues.values()):
            if queue is own:
                break
            yield from reversed(queue.running)
        for sequence in own.surplus(newcomer.job):
            if sequence.last_step != self._step.number:
                yield sequence

    def _preempt(self, victim: Sequence) -> None:
        """Free a running sequence's pages. It recomputes what the prefix cache has lost by then."""
        self.preemptions += 1
        if victim.is_beam and not victim.pending:  # it has done its part in this round
            self._remove(victim)
            return
        victim.was_preempted = True
        self.cache.free(victim)
        victim.job.queue.requeue(victim)
        self.preempted.add(victim)

    def _is_resting(self, sequence: Sequence) -> bool:
        """Whether it is a beam that has reported, and waits for the others of its round."""
        if not sequence.is_beam or sequence.pending:
            return False
        return sequence.in_flight is None and sequence.last_step != self._step.number

    def _remove(self, sequence: Sequence) -> None:
        del self.requests[sequence.request.id].sequences[sequence.choice]
        sequence.job.queue.remove(sequence)
        self.preempted.discard(sequence)
        self.cache.free(sequence)
        self._unfinished -= 1
