"""Run a JSONL file of requests in OpenAI's batch format."""

import argparse
import asyncio
import sys
from pathlib import Path

from xllm.cli.flags import Parser, add_model, engine_settings, load_model
from xllm.config import EngineConfig
from xllm.worker.heap import loading


def add_arguments(parser: Parser) -> None:
    parser.add_argument("-i", "--input", "--input-file", type=Path, required=True, metavar="FILE")
    parser.add_argument(
        "-o",
        "--output",
        "--output-file",
        type=Path,
        required=True,
        metavar="FILE",
        help="resumed if it exists",
    )
    add_model(parser)


def run(arguments: argparse.Namespace) -> int:
    from xllm.server.batch.input_file import read_lines
    from xllm.server.batch.output_file import ModelIdentity, OutputFile

    config = EngineConfig(**engine_settings(arguments))
    lines = read_lines(arguments.input)
    with OutputFile(arguments.output, arguments.input) as output:
        # Only now, so that a faulty file is refused without waiting for torch.
        with loading():
            from xllm.checkpoint.adapter import Adapter
            from xllm.checkpoint.hub import Location
            from xllm.checkpoint.tensor_files import hash_of
            from xllm.frontend.text.tokenizer_files import read_chat_template
            from xllm.models.checkpoint import Checkpoint
            from xllm.server.batch.runner import run_batch

        checkpoint = Checkpoint.of(config)
        digest = checkpoint.digest(weights=config.load_format != "dummy")
        template = read_chat_template(config.chat_template)
        overrides = [config.tokenizer, template, config.override_generation_config]
        if any(overrides):
            digest = hash_of(digest, overrides)
        if paths := config.lora_paths:
            adapters = {name: Adapter(Location(paths[name])).digest() for name in sorted(paths)}
            digest = hash_of(digest, adapters)
        model = ModelIdentity(checkpoint.location.name, digest, tuple(paths))
        output.check_model(model)

        llm = load_model(arguments)
        pending = output.resume(lines, model)
        asyncio.run(run_batch(llm, pending, output))

    done_before = len(lines) - len(pending)
    counts = f"{output.succeeded} succeeded, {output.failed} failed"
    print(f"{counts}, {done_before} were done before", file=sys.stderr)
    return 0 if output.succeeded or done_before else 1
