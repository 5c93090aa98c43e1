"""The link over which rank 0 sends its commands to the others."""

from datetime import timedelta
from typing import Any

import torch

from xllm.distributed.framing import read_message, to_frames
from xllm.distributed.serialization import Message, decode, encode

_FOR_EVER = timedelta(days=3650)
_TAG = 1  # collectives on the same group use 0


class CommandChannel:
    """Commands over a gloo group."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def send(self, message: Message | None) -> None:
        """`None` tells the ranks to stop."""
        followers = range(1, self._group.size())
        for frame in to_frames(encode(message)):
            tensor = torch.frombuffer(frame, dtype=torch.uint8)
            sends = [self._group.send([tensor], rank, _TAG) for rank in followers]
            for send in sends:
                send.wait()

    def receive(self) -> Message | None:
        return decode(read_message(self._receive_frame))

    def _receive_frame(self, size: int) -> bytes:
        buffer = torch.empty(size, dtype=torch.uint8)
        self._group.recv([buffer], 0, _TAG).wait(_FOR_EVER)
        return buffer.numpy().tobytes()
