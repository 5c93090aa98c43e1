"""Hands the engine's events to an event loop, waking it once for a whole step's."""

import asyncio
from collections import deque
from weakref import WeakKeyDictionary

from xllm.engine.messages import TokenEvent


class Inbox:
    """The events on their way to one task of the running loop."""

    def __init__(self) -> None:
        self.events: deque[TokenEvent] = deque()
        self._loop = asyncio.get_running_loop()
        self._waker = _wakers.setdefault(self._loop, _Waker())
        self._sleeper: asyncio.Future[None] | None = None

    def put(self, event: TokenEvent) -> None:
        """A `Sink`, for any thread."""
        if self._loop.is_closed():
            raise RuntimeError("the event loop has closed")
        self.events.append(event)

        sleeper = self._sleeper
        if sleeper:
            self._waker.wake(self._loop, sleeper)

    async def wait(self) -> None:
        """Until there is an event. Other tasks get a turn even if there is one already."""
        sleeper = self._loop.create_future()
        self._sleeper = sleeper  # before the check, or an event could slip between the two
        try:
            await (asyncio.sleep(0) if self.events else sleeper)
        finally:
            self._sleeper = None


class _Waker:
    """Wakes many tasks of one event loop with a single call from another thread."""

    def __init__(self) -> None:
        self._sleepers: deque[asyncio.Future[None]] = deque()
        self._called = False

    def wake(self, loop: asyncio.AbstractEventLoop, sleeper: asyncio.Future[None]) -> None:
        self._sleepers.append(sleeper)
        if not self._called:
            self._called = True
            loop.call_soon_threadsafe(self._wake_all)

    def _wake_all(self) -> None:
        self._called = False
        while self._sleepers:
            sleeper = self._sleepers.popleft()
            if not sleeper.done():
                sleeper.set_result(None)


_wakers: WeakKeyDictionary[asyncio.AbstractEventLoop, _Waker] = WeakKeyDictionary()
