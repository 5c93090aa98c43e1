"""Fuzz the readers of a batch's input and output with atheris.

    python tests/fuzz/fuzz_batch_files.py -max_total_time=30

A file is either refused and left alone, or resumed so that every line has exactly one result.
"""

import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["xllm.server"]):
    from xllm.console import configure_logging
    from xllm.errors import ConfigError
    from xllm.server.batch.input_file import read_lines
    from xllm.server.batch.output_file import ModelIdentity, OutputFile

SAMPLES = Path(__file__).parents[1] / "core" / "cli" / "batch-0.2.0"
MODEL = ModelIdentity("tiny", "digest")
SEPARATOR = b"\n~~~\n"  # between the input and the output


def resume(source, output):
    """Returns the lines that were pending."""
    lines = read_lines(source)
    with OutputFile(output, source) as file:
        pending = file.resume(lines, MODEL)
        for line in pending:
            file.write(line, 200, {"model": MODEL.name})
    return pending


def check(data):
    requests, _, results = data.partition(SEPARATOR)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in.jsonl")
        output = Path(folder, "out.jsonl")
        source.write_bytes(requests)
        output.write_bytes(results)
        try:
            resume(source, output)
        except ConfigError:
            assert output.read_bytes() == results
            return

        assert resume(source, output) == []
        texts = [raw.decode("utf-8-sig") for raw in output.read_bytes().split(b"\n")]
        ids = [json.loads(text)["id"] for text in texts if text.strip()]
        for line in read_lines(source):
            assert ids.count(line.id) == 1


def main():
    configure_logging("error", json=False)
    sample = SEPARATOR.join((SAMPLES / name).read_bytes() for name in ("in.jsonl", "out.jsonl"))
    with tempfile.NamedTemporaryFile() as seed:
        seed.write(sample)
        seed.flush()
        atheris.Setup([*sys.argv, f"-seed_inputs={seed.name}"], check)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
