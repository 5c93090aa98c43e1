"""Fuzz the commands between ranks: `python tests/fuzz/fuzz_rank_messages.py -max_total_time=30`.

Whatever arrives is refused with a `RankError`, or is a command that survives another trip.
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1]))
with atheris.instrument_imports(include=["xllm.distributed", "xllm.codec"]):
    from support.messages import example_messages, receiving
    from xllm.distributed.framing import FIRST_FRAME, read_message, to_frames
    from xllm.distributed.serialization import decode, encode
    from xllm.errors import RankError


def check(data):
    # A header whose checksum is right may announce more frames, which this link never brings.
    with suppress(RankError, EOFError):
        read_message(receiving(data.ljust(FIRST_FRAME)))

    # With the right checksums, so that the damage reaches the decoder.
    assert read_message(receiving(b"".join(to_frames(data)))) == data
    try:
        command = decode(data)
    except RankError:
        return
    message = encode(command)
    assert encode(decode(message)) == message


def main():
    with tempfile.TemporaryDirectory() as corpus:
        for i, command in enumerate(example_messages()):
            Path(corpus, str(i)).write_bytes(encode(command))
        atheris.Setup([*sys.argv, "-malloc_limit_mb=64", corpus], check)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
