"""Hand the engine's events to an event loop, waking it once for a whole step's."""

import asyncio
from collections import deque
from functools import partial
from weakref import WeakKeyDictionary

from xllm.engine.loop import Sink
from xllm.engine.messages import TokenEvent


class _Mailbox:
    """The events on their way to one event loop."""

    def __init__(self) -> None:
        self._letters: deque[tuple[asyncio.Queue[TokenEvent], TokenEvent]] = deque()
        self._announced = False

    def post(
        self, loop: asyncio.AbstractEventLoop, queue: asyncio.Queue[TokenEvent], event: TokenEvent
    ) -> None:
        self._letters.append((queue, event))
        # A closed loop raises, which tells the engine to stop.
        if not self._announced or loop.is_closed():
            self._announced = True
            loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._announced = False
        while self._letters:
            queue, event = self._letters.popleft()
            queue.put_nowait(event)


_mailboxes: WeakKeyDictionary[asyncio.AbstractEventLoop, _Mailbox] = WeakKeyDictionary()


def sink_into(queue: asyncio.Queue[TokenEvent]) -> Sink:
    """For a queue of the running loop."""
    loop = asyncio.get_running_loop()
    return partial(_mailboxes.setdefault(loop, _Mailbox()).post, loop, queue)
