"""Runs a checkpoint's chat template in Jinja's sandbox, within limits on time and size."""

import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

from xllm.errors import TOO_LONG, RequestError, describe
from xllm.frontend.text.escaping import MARK, MAX_CHARACTERS, unmark
from xllm.frontend.text.template_sandbox import compile_template
from xllm.frontend.text.tokenizer import Message, Tokenizer

MAX_SECONDS = 5
"""Of CPU time. Some templates take time in the square of the number of messages."""

IMAGE_MARK = re.compile("\udfff([0-9]+)\udfff")
"""Stands for an image in a message's content, with its index. No valid text holds a surrogate."""

_END_OF_PREFILL = f"{MARK}{MARK}^END^ "


def image_mark(index: int) -> str:
    return f"\udfff{index}\udfff"


class TemplateRefusalError(RequestError):
    """The template raised an error, so it might take the conversation in another shape."""

    def __init__(self, error: Exception) -> None:
        super().__init__("messages", f"the chat template refused them: {unmark(describe(error))}")


class ChatTemplate:
    """A tokenizer's template. Those of vision models take content as a list of parts."""

    def __init__(self, tokenizer: Tokenizer, *, takes_parts: bool) -> None:
        self._sources = tokenizer.chat_templates
        self._named_tokens = tokenizer.named_tokens
        self._takes_parts = takes_parts

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
    ) -> str:
        """The prompt, with the special tokens that it starts with."""
        prefill = variables.get("continue_final_message")
        if not prefill:
            return self._run(messages, tools, {"add_generation_prompt": True, **variables})

        key = prefill if isinstance(prefill, str) else "content"
        final = {**messages[-1], key: f"{messages[-1].get(key) or ''}{_END_OF_PREFILL}"}
        variables = {**variables, "add_generation_prompt": False}
        return _cut_at_prefill(self._run([*messages[:-1], final], tools, variables))

    def _run(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
    ) -> str:
        name = "tool_use" if tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise RequestError(
                "messages", "this model has no chat template; give it a plain prompt"
            )
        context = {
            **self._named_tokens,
            "documents": None,
            **variables,
            "messages": [self._shown(message) for message in messages],
            "tools": tools or None,
        }

        try:
            return _run_within_limits(compile_template(self._sources[name]), context)
        except RequestError:
            raise
        except Exception as error:
            raise TemplateRefusalError(error) from error

    def _shown(self, message: Message) -> Message:
        """A message with its reasoning under each name that templates read, and its parts."""
        shown = dict(message)
        for key in ("reasoning_content", "thinking", "reasoning"):
            if key in message:
                shown["reasoning_content"] = message[key]
                shown.setdefault("thinking", message[key])
                break
        if self._takes_parts and message["content"] is not None:
            shown["content"] = _parts(message["content"])
        return shown


def _run_within_limits(template: Any, context: Mapping[str, Any]) -> str:
    deadline = time.thread_time() + MAX_SECONDS
    chunks = []
    size = 0
    for chunk in template.generate(context):
        chunks.append(chunk)
        size += len(chunk)
        if size > 2 * MAX_CHARACTERS:
            problem = f"has more than {2 * MAX_CHARACTERS} characters after the chat template"
            raise RequestError("messages", problem, TOO_LONG)
        if time.thread_time() > deadline:
            problem = f"takes the chat template more than its limit of {MAX_SECONDS} s"
            raise RequestError("messages", problem, TOO_LONG)
    return "".join(chunks)


def _cut_at_prefill(prompt: str) -> str:
    end = prompt.rfind(_END_OF_PREFILL.rstrip())
    if end < 0:
        raise RequestError("messages", "the chat template drops the text that is to be continued")
    template_trims = not prompt.startswith(_END_OF_PREFILL, end)
    return prompt[:end].rstrip() if template_trims else prompt[:end]


def _parts(content: str) -> list[dict[str, str]]:
    parts = []
    for i, piece in enumerate(IMAGE_MARK.split(content)):  # text and images take turns
        if i % 2:
            parts.append({"type": "image"})
        elif piece:
            parts.append({"type": "text", "text": piece})
    return parts or [{"type": "text", "text": ""}]
