"""No field in the installed SDKs' request types is taken for a misspelling of one of ours."""

import typing

import pytest
from anthropic.types import message_create_params
from anthropic.types.beta import message_count_tokens_params
from anthropic.types.beta import message_create_params as beta_create_params
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from typing_extensions import get_type_hints, is_typeddict

from xllm.server.protocols.anthropic import CountBody, MessagesBody
from xllm.server.protocols.chat import ChatBody
from xllm.server.protocols.completions import CompletionBody
from xllm.server.protocols.fields import Fields, near_miss
from xllm.server.protocols.responses import ResponsesBody
from xllm.server.protocols.retrieval import EmbeddingsBody


def members(annotation):
    """The types in an annotation, through unions and lists."""
    yield annotation
    for argument in typing.get_args(annotation):
        yield from members(argument)


def is_fields(kind):
    return not typing.get_args(kind) and isinstance(kind, type) and issubclass(kind, Fields)


def false_alarms(theirs, ours, nested, path=""):
    """`ours` maps the known keys of an object to their annotations."""
    for name, annotation in get_type_hints(theirs).items():
        if name not in ours:
            if meant := near_miss(name, ours):
                yield f"{path}{name} for {meant}"
            continue

        inner = inner_keys(ours[name], nested.get(name, ()))
        if inner and path.count(".") < 4:
            for kind in filter(is_typeddict, members(annotation)):
                yield from false_alarms(kind, inner, nested, f"{path}{name}.")


def inner_keys(annotation, plain_keys):
    model = next(filter(is_fields, members(annotation)), None)
    if model is None:
        return dict.fromkeys(plain_keys)
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (completion_create_params.CompletionCreateParamsStreaming, CompletionBody),
        (chat_create_params.CompletionCreateParamsStreaming, ChatBody),
        (response_create_params.ResponseCreateParamsStreaming, ResponsesBody),
        (embedding_create_params.EmbeddingCreateParams, EmbeddingsBody),
        (message_create_params.MessageCreateParamsStreaming, MessagesBody),
        (beta_create_params.MessageCreateParamsStreaming, MessagesBody),
        (message_count_tokens_params.MessageCountTokensParams, CountBody),
    ],
)
def test_no_false_alarm(theirs, ours):
    assert set(false_alarms(theirs, inner_keys(ours, ()), ours.nested)) == set()
