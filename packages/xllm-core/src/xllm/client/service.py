"""The engine's side of a client's messages, the same on a thread and in a process."""

import copy
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from attrs import evolve

from xllm.backend import MemoryInfo
from xllm.backend.active import Backend
from xllm.client.audio_queue import AudioQueue
from xllm.client.constraints import ConstraintBuilder
from xllm.client.image_encoder import HeldImage, ImageEncoder
from xllm.client.image_queue import ImageQueue
from xllm.engine import protocol
from xllm.engine.client import CLOSED
from xllm.engine.loop import EngineLoop
from xllm.engine.messages import Constraint, Request
from xllm.engine.stats import EngineStats
from xllm.errors import CheckpointError, GenerationError
from xllm.frontend.images import ImageFile
from xllm.frontend.text.tokenizer import Tokenizer
from xllm.worker.text_encoder.loader import TextEncoderWorker
from xllm.worker.worker import Worker


class EngineService:
    """A running engine, with what it holds for requests: constraints and images. Thread-safe."""

    def __init__(
        self,
        info: protocol.EngineInfo,
        loop: EngineLoop,
        worker: Worker | TextEncoderWorker,
        tokenizer: Tokenizer,
        audio_queue: AudioQueue | None = None,
    ) -> None:
        self.info = info
        self.loop = loop
        self.scheduler = loop.engine.scheduler
        self.backend: Backend = worker.backend
        self.constraints = ConstraintBuilder(tokenizer, info)
        self.audio_queue = audio_queue
        self._device_stats = worker.stats
        models = worker.models if isinstance(worker, Worker) else None
        self._adapter_loader = models.adapter_loader if models else None

        self._closing = threading.RLock()  # so that no handle goes while a submit looks it up
        self._held_constraints: dict[int, Constraint | None] = {}
        self._held_images: dict[int, HeldImage] = {}
        self._image_queue: ImageQueue | None = None
        if models and (vision := models.main.vision):
            encoder = ImageEncoder(vision, info.config.max_image_memory, self._device_stats)
            self._image_queue = ImageQueue(encoder, loop)

    def report_to(self, receive: Callable[[protocol.Report], None]) -> None:
        def on_report(report: protocol.Report) -> None:
            if isinstance(report, protocol.StepEvents) and report.finished:
                for queue in self._queues:
                    queue.forget(report.finished)
            receive(report)

        self.loop.on_report = on_report
        if self.loop.failure:
            receive(protocol.Stopped(self.loop.failure))

    def run(self, command: protocol.Command) -> None:
        """Takes no time: the work is left to the stepping thread."""
        match command:
            case protocol.Submit(requests):
                with self._closing:
                    if not self.loop.failure:
                        self._submit(requests)
            case protocol.Abort(request_ids, choice):
                queue = self._image_queue
                if queue and choice is None:
                    queue.forget(request_ids)
                self.loop.abort(request_ids, choice)
            case protocol.Release(handle):
                self._held_constraints.pop(handle, None)
                self._held_images.pop(handle, None)
            case protocol.GiveUp(reason):
                self.loop.fail(reason)
            case protocol.Freeze(is_frozen):
                self.loop.freeze(is_frozen)

    def answer(self, question: protocol.Question[Any], handle: int) -> Any:
        """May be slow. `handle` is for what the question asks to hold."""
        match question:
            case protocol.GetStats():
                return self.stats()
            case protocol.WarmUpGrammars():
                self.constraints.grammars.warm_up()
                return protocol.Done()
            case protocol.LoadAdapter(slot, path):
                self._load_adapter(slot, path)
                return protocol.Done()
            case protocol.HoldConstraint():
                constraint, facts = self.constraints.build(question)
                self._held_constraints[handle] = constraint
                return facts
            case protocol.CountImageTokens(field, width, height):
                return protocol.TokenCount(self._encoder.count_tokens(field, width, height))
            case protocol.DescribeImage(field, content):
                return self._encoder.describe(ImageFile(field, content))
            case protocol.HoldImage(field, content, cache_salt):
                image = self._encoder.hold(ImageFile(field, content), cache_salt)
                self._held_images[handle] = image
                return image.facts
        raise TypeError(f"{type(question).__name__} is no known question")

    def stats(self) -> EngineStats:
        scheduler = self.scheduler
        memory = MemoryInfo()
        with suppress(RuntimeError):  # a device that has failed cannot tell
            memory = self.backend.memory_info()

        return EngineStats(
            running=scheduler.running,
            waiting=scheduler.waiting + sum(queue.num_sequences for queue in self._queues),
            preempted=len(scheduler.preempted),
            preemptions=scheduler.preemptions,
            used_pages=sum(len(pool.holders) for pool in scheduler.cache.pools),
            total_pages=sum(pool.size for pool in scheduler.cache.pools),
            memory=memory,
            backend=self.backend.counters(),
            device=copy.deepcopy(self._device_stats),
        )

    def close(self) -> None:
        """Stop the engine, and drop the caches and the vision tower."""
        if self._image_queue:
            self._image_queue.close()
            self._image_queue = None
        self.audio_queue = None
        self.constraints.grammars.close()
        self.loop.close()
        self._adapter_loader = None
        with self._closing:
            self._held_images.clear()
            self._held_constraints.clear()

    @property
    def _queues(self) -> list[ImageQueue | AudioQueue]:
        """Those in which requests wait for an encoder."""
        return [queue for queue in (self._image_queue, self.audio_queue) if queue]

    @property
    def _encoder(self) -> ImageEncoder:
        queue = self._image_queue
        if queue is None:
            raise GenerationError(CLOSED)
        return queue.encoder

    def _load_adapter(self, slot: int, path: str) -> None:
        self.loop.call(lambda engine: engine.install_adapter(slot, path))
        loader = self._adapter_loader
        if loader and loader.failure:
            raise CheckpointError(loader.failure)

    def _submit(self, requests: list[Request]) -> None:
        if audio_queue := self.audio_queue:
            audio_queue.add(requests)
            return

        ready = []
        for index, request in enumerate(requests):
            if resolved := self._resolve(request, index):
                ready.append(resolved)
        if ready:
            self.loop.add(ready)

    def _resolve(self, request: Request, index: int) -> Request | None:
        """The request with what its handles name, or `None` if it waits for its images."""
        if request.constraint_handle is not None:
            constraint = self._held_constraints[request.constraint_handle]
            request = evolve(request, constraint=constraint)

        if not request.image_slots:
            return request
        queue = self._image_queue
        images = [self._held_images.pop(slot.handle) for slot in request.image_slots]
        return queue.add(request, images, index) if queue else None
