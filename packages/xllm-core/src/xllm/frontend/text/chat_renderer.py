"""From a conversation to its prompt, in whatever shape the model's template can take."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

from attrs import frozen

from xllm.errors import RequestError
from xllm.frontend.images import ImageSource
from xllm.frontend.text import history
from xllm.frontend.text.chat_template import IMAGE_MARK, ChatTemplate, TemplateRefusalError
from xllm.frontend.text.conversation import MessageReader
from xllm.frontend.text.escaping import Escaper, TemplateInput
from xllm.frontend.text.template_traits import TemplateProbe, TemplateTraits
from xllm.frontend.text.tokenizer import Message, Tokenizer
from xllm.frontend.text.tool_formats import HERMES, ToolFormat

Function = Mapping[str, Any]

_RESERVED_VARIABLES = {"chat_template", "conversation", "messages", "tokenize", "tools"}
_MANY_MESSAGES = 256


@frozen
class ChatPrompt:
    """A rendered conversation."""

    escaped: str
    """For `Tokenizer.encode_escaped`. It has one placeholder for each image."""
    images: list[ImageSource]
    """In the order of their placeholders."""


class ChatRenderer:
    """Renders conversations for one model. Thread-safe.

    `tool_format` is the model's own, if it has one that we can parse. `image_placeholder` is what
    its template writes for an image, if it takes any.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        tool_format: ToolFormat | None = None,
        image_placeholder: str | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._knows_calls = tool_format is not None
        self._tool_format = tool_format or HERMES
        self._image_placeholder = image_placeholder
        self._template = ChatTemplate(tokenizer, takes_parts=image_placeholder is not None)
        self._probe = TemplateProbe(self._template, with_tools=False)
        # Rendering is Python, so several long ones at once would only starve the other threads.
        self._long_conversation = threading.Lock()

    def render(
        self,
        messages: Sequence[Message],
        functions: Sequence[Function] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> ChatPrompt:
        if not messages:
            raise RequestError("messages", "is empty")
        with self._long_conversation if len(messages) > _MANY_MESSAGES else nullcontext():
            return self._render(messages, functions, variables or {})

    @cached_property
    def escaper(self) -> Escaper:
        return Escaper(self._tokenizer.control_tokens, self._tokenizer.chat_template)

    def _render(
        self,
        messages: Sequence[Message],
        functions: Sequence[Function],
        variables: Mapping[str, Any],
    ) -> ChatPrompt:
        lists_tools = bool(functions) and self._knows_calls and self._traits_with_tools.tools
        traits = self._traits_with_tools if lists_tools else self._traits
        style = traits.calls if self._knows_calls else None

        escape = TemplateInput(self.escaper)
        reader = MessageReader(
            escape=escape,
            reasoning_markers=self._reasoning_markers,
            text_arguments=style is not None and style.text_arguments,
            takes_images=self._image_placeholder is not None,
        )
        plain = [reader.read(message, f"messages[{i}]") for i, message in enumerate(messages)]
        functions = [escape.data(function, "tools") for function in functions]
        variables = _read_variables(variables, escape)

        if call_id := self._tool_format.call_id:
            plain = history.rename_calls(plain, call_id)
        if functions and not lists_tools:
            plain = history.describe_tools(plain, functions, self._tool_format)
            functions = []

        refusals = []
        for shaped, listed in self._shapes(plain, functions, traits):
            try:
                return self._run_template(shaped, listed, variables, reader.images)
            except TemplateRefusalError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _shapes(
        self, messages: list[Message], functions: Sequence[Function], traits: TemplateTraits
    ) -> Iterator[tuple[list[Message], Sequence[Function]]]:
        """The conversation as it is, and then with more and more repairs.

        What the template would lose without a word, its traits tell. What it refuses, it tells.
        """
        complete_functions = list(map(_complete_function, functions))
        if self._knows_calls and (style := traits.calls):
            repaired = history.fit_system_messages(messages, traits)
            yield history.fit_calls(repaired, style), functions

            repairs = [history.link_results, history.alternate_roles, history.acknowledge_results]
            if not style.text_arguments:
                repaired = history.wrap_broken_arguments(repaired)
            for repair in repairs:
                repaired = repair(repaired)
                yield history.fit_calls(repaired, style), complete_functions

        spelled = history.spell_out_calls(messages, self._tool_format)
        spelled = history.fit_system_messages(spelled, traits)
        yield spelled, functions
        for repair in (history.alternate_roles, history.add_empty_reasoning):
            spelled = repair(spelled)
            yield spelled, complete_functions

    def _run_template(
        self,
        messages: list[Message],
        functions: Sequence[Function],
        variables: Mapping[str, Any],
        images: list[ImageSource],
    ) -> ChatPrompt:
        if images:
            contents = (message["content"] or "" for message in messages)
            images = [images[int(i)] for text in contents for i in IMAGE_MARK.findall(text)]
            messages = list(map(self._with_images_as_text, messages))
        tools = [{"type": "function", "function": function} for function in functions]
        return ChatPrompt(self._template.render(messages, tools, variables), images)

    def _with_images_as_text(self, message: Message) -> Message:
        """Few templates expect an image in a tool's result, so we write what they would for one."""
        if message["role"] != "tool":
            return message
        return {
            **message,
            "content": IMAGE_MARK.sub(lambda _: self._image_text, message["content"]),
        }

    @cached_property
    def _traits(self) -> TemplateTraits:
        return self._probe.traits()

    @cached_property
    def _traits_with_tools(self) -> TemplateTraits:
        return TemplateProbe(self._template, with_tools=True).traits()

    @cached_property
    def _reasoning_markers(self) -> frozenset[str]:
        source = self._tokenizer.chat_template
        used = [token for token in self._tokenizer.control_tokens if token in source]
        return self._probe.reasoning_markers(used)

    @cached_property
    def _image_text(self) -> str:
        placeholder = self._image_placeholder or ""
        text = self._probe.image_text()
        return text if placeholder in text else placeholder


def _read_variables(variables: Mapping[str, Any], escape: TemplateInput) -> Mapping[str, Any]:
    field = "chat_template_kwargs"
    if reserved := _RESERVED_VARIABLES & variables.keys():
        raise RequestError(field, f"may not set {min(reserved)}")
    if variables.get("continue_final_message") and variables.get("add_generation_prompt"):
        problem = "cannot be combined with add_generation_prompt"
        raise RequestError("continue_final_message", problem)
    return {name: escape.data(value, field) for name, value in variables.items()}


def _complete_function(function: Function) -> Function:
    """A function with the fields that OpenAI's form lets it leave out."""
    parameters = function.get("parameters") or {}
    if isinstance(parameters, Mapping):
        parameters = {"type": "object", "properties": {}, "required": [], **parameters}
    return {**function, "description": function.get("description") or "", "parameters": parameters}
