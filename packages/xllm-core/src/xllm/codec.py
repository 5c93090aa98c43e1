"""Plain messages as bytes: MessagePack, with arrays as raw bytes. It can carry no code."""

from collections import Counter
from numbers import Integral, Real
from typing import Any, Generic, TypeVar, cast, get_args, get_origin

import msgspec
import numpy as np

_Message = TypeVar("_Message")

_DTYPE_NAMES = ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
_DTYPES = {dtype.str: dtype for dtype in map(np.dtype, _DTYPE_NAMES)}


class DamagedMessageError(ValueError):
    """Bytes that are no message of the expected kinds."""


class Codec(Generic[_Message]):
    """The serializer for a set of message classes. Both ends list them in the same order.

    A message is an attrs class or a named tuple. Its fields hold numbers, text, bytes, NumPy
    arrays, more such classes, and containers of these. Decoding checks each value against its
    field's annotation, and an array against the dtype there. Thread-safe.
    """

    def __init__(self, *kinds: type) -> None:
        self._tags = {kind: tag for tag, kind in enumerate(kinds)}
        self._encoder = msgspec.msgpack.Encoder(enc_hook=_pack)
        self._envelope = msgspec.msgpack.Decoder(tuple[int, msgspec.Raw])
        self._decoders: dict[int, msgspec.msgpack.Decoder[Any]] = {
            tag: msgspec.msgpack.Decoder(kind, dec_hook=_unpack) for kind, tag in self._tags.items()
        }

    def encode(self, message: _Message) -> bytes:
        return self._encoder.encode((self._tags[type(message)], message))

    def decode(self, data: bytes | bytearray | memoryview) -> _Message:
        try:
            tag, body = self._envelope.decode(data)
            if tag not in self._decoders:
                raise DamagedMessageError(f"there is no kind of message number {tag}")
            return cast(_Message, self._decoders[tag].decode(body))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise DamagedMessageError(str(error)) from None


def _pack(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, str):  # of a subclass
        return str.__str__(value)
    raise TypeError(f"a {type(value).__name__} is not plain data")


def _unpack(annotation: Any, value: Any) -> Any:
    """The types that msgspec does not know. It reports a `TypeError` or `ValueError` as damage."""
    kind = get_origin(annotation) or annotation
    if kind is np.ndarray:
        return _unpack_array(annotation, value)
    if kind is Counter:
        return Counter(msgspec.convert(value, dict[str, int]))
    raise TypeError(f"a {annotation} is not plain data")


def _unpack_array(annotation: Any, value: Any) -> Any:
    name, shape, data = msgspec.convert(value, tuple[str, tuple[int, ...], bytes])

    # Looked up and not parsed, since NumPy's parser takes much else.
    dtype = _DTYPES.get(name)
    if dtype is None or _element_type(annotation) not in (Any, dtype.type):
        raise TypeError(f"an array has the wrong dtype {name[:8]!r}")
    return np.frombuffer(data, dtype).reshape(shape).copy()  # so it is aligned and writable


def _element_type(annotation: Any) -> Any:
    """The `np.int32` of `NDArray[np.int32]`."""
    arguments = get_args(annotation)
    return get_args(arguments[1])[0] if arguments else Any
