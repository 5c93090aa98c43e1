"""Chat with a model in the terminal."""

import argparse
import sys

from xllm.cli.flags import Parser, add_model, add_url, given, load_model
from xllm.config import EngineConfig
from xllm.errors import ConfigError
from xllm.params import SamplingParams

_SAMPLING = ("temperature", "top_p", "max_tokens", "seed")


def add_arguments(parser: Parser) -> None:
    add_url(parser)
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    parser.add_argument("--temperature", type=float, help="0 is greedy (default: the checkpoint's)")
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--max-tokens", type=int, help="of each reply")
    parser.add_argument("--seed", type=int)
    parser.add_argument(
        "--no-history", action="store_true", help="neither read nor write the file of typed lines"
    )
    add_model(parser)


def run(arguments: argparse.Namespace) -> int:
    sampling = {name: value for name in _SAMPLING if (value := vars(arguments)[name]) is not None}
    params = SamplingParams(**sampling)
    from xllm.cli.chat import models, session

    model: models.ChatModel
    if arguments.url:
        if settings := given(arguments, EngineConfig):
            raise ConfigError(f"with --url, {', '.join(settings)} must be set on the server")
        name = arguments.model or arguments.model_flag
        model = models.Remote(arguments.url, name, arguments.api_key, sampling)
    else:
        model = models.Local(load_model(arguments), params)

    chat = session.Session(model, arguments.system)
    if sys.stdin.isatty():
        from xllm.cli.chat.prompt import Prompt

        chat.run_typed(Prompt(session.COMMAND_NAMES, keep_history=not arguments.no_history))
    else:
        chat.run_piped(sys.stdin)
    return 0
