"""Messages of any length over a link whose receiver must say how much it expects."""

import struct
import zlib
from collections.abc import Callable

from xllm.distributed.serialization import damaged

FIRST_FRAME = 8192
"""Bytes, with the header. Most messages need no second frame."""
LATER_FRAME = 1 << 24
"""At most. So a receiver never allocates much more than has really arrived."""

_HEADER = struct.Struct("<QII")  # the message's length, that number's CRC, and the message's


def to_frames(message: bytes) -> list[bytearray]:
    header = _HEADER.pack(len(message), _length_crc(len(message)), zlib.crc32(message))
    whole = bytearray(header) + message
    later = [whole[i : i + LATER_FRAME] for i in range(FIRST_FRAME, len(whole), LATER_FRAME)]
    return [whole[:FIRST_FRAME].ljust(FIRST_FRAME), *later]


def read_message(receive_frame: Callable[[int], bytes]) -> bytes:
    """`receive_frame` gives the next frame, of so many bytes. Damage raises `RankError`."""
    first = receive_frame(FIRST_FRAME)
    length, length_crc, message_crc = _HEADER.unpack_from(first)
    if length_crc != _length_crc(length):  # or we would wait for frames that never come
        raise damaged("its length fails the checksum")

    end = _HEADER.size + length
    parts = [first[_HEADER.size : end]]
    for start in range(FIRST_FRAME, end, LATER_FRAME):
        parts.append(receive_frame(min(LATER_FRAME, end - start)))
    message = b"".join(parts)
    if zlib.crc32(message) != message_crc:
        raise damaged("its content fails the checksum")
    return message


def _length_crc(length: int) -> int:
    return zlib.crc32(length.to_bytes(8, "little"))
