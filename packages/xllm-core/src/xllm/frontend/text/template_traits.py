"""Finds out what a chat template can express, by rendering small conversations with it.

Templates seldom say what they cannot take. Many just leave it out of the prompt.
"""

from collections.abc import Sequence
from typing import Any

from attrs import evolve, frozen

from xllm.errors import RequestError
from xllm.frontend.text.chat_template import ChatTemplate, image_mark
from xllm.frontend.text.reasoning import REASONING_MARKERS
from xllm.frontend.text.tokenizer import Message


@frozen(kw_only=True)
class CallStyle:
    """How a template wants past tool calls."""

    text_arguments: bool = False
    """As JSON text, not as a mapping."""
    null_content: bool = False
    """A message that only calls has null content, not an empty string."""
    text_beside_calls: bool = True
    """One message may hold both."""
    short_ids: bool = False
    """Ids must have nine characters."""
    parallel: bool = True
    """One message may hold several calls."""


@frozen(kw_only=True)
class TemplateTraits:
    """What reaches the prompt when a template is given it."""

    system: bool = True
    system_before_results: bool = True
    """The system message is still shown when the conversation ends with a tool's result."""
    several_systems: bool = True
    late_system: bool = True
    """A system message after the first turn."""
    tools: bool = False
    calls: CallStyle | None = None
    """None if the template shows no calls or no results."""


def _message(role: str, content: str | None, **rest: Any) -> Message:
    return {"role": role, "content": content, **rest}


_SYSTEM = _message("system", "first-rule")
_SECOND_SYSTEM = _message("system", "second-rule")
_QUESTION = _message("user", "first-question")
_ANSWER = _message("assistant", "first-answer")
_FOLLOW_UP = _message("user", "second-question")
_PROPERTIES = {"place": {"type": "string", "description": "Where"}}
_FUNCTION = {
    "name": "look_up",
    "description": "Looks up",
    "parameters": {"type": "object", "properties": _PROPERTIES, "required": ["place"]},
}


class TemplateProbe:
    """Tries conversations on a template, with or without tools on offer."""

    def __init__(self, template: ChatTemplate, *, with_tools: bool) -> None:
        self._template = template
        self._tools = [{"type": "function", "function": _FUNCTION}] if with_tools else []

    def traits(self) -> TemplateTraits:
        if not self._shows([_QUESTION]):  # the template needs something that we cannot guess
            return TemplateTraits()
        calls = self._call_style()
        return TemplateTraits(
            system=self._shows([_SYSTEM, _QUESTION]),
            system_before_results=calls is None or self._shows([_SYSTEM, *_tool_loop(calls)]),
            several_systems=self._shows([_SYSTEM, _SECOND_SYSTEM, _QUESTION]),
            late_system=self._shows([_SYSTEM, _QUESTION, _ANSWER, _SECOND_SYSTEM, _FOLLOW_UP]),
            tools="look_up" in self._render([_QUESTION]),
            calls=calls,
        )

    def reasoning_markers(self, tokens: Sequence[str]) -> frozenset[str]:
        """The tokens by which the template finds reasoning in past replies, to leave it out."""
        closers = {token for token in tokens if self._kept_around(token) == (False, True)}
        openers = {token for token in tokens if self._kept_around(token) == (True, False)}
        for opener in openers:
            closers |= {token for token in tokens if all(self._kept_around(opener + token))}
        openers |= {closer.replace("/", "") for closer in closers}
        return REASONING_MARKERS | openers | closers

    def image_text(self) -> str:
        """What the template writes for an image in the middle of a user's text, if anything."""
        prompt = self._render([_message("user", f"text-before{image_mark(0)}text-after")])
        return prompt.partition("text-before")[2].rpartition("text-after")[0]

    def _kept_around(self, text: str) -> tuple[bool, bool]:
        """Whether what comes before this text in a past reply is shown, and what comes after."""
        answer = _message("assistant", f"text-before{text}text-after")
        prompt = self._render([_QUESTION, answer, _FOLLOW_UP])
        return "text-before" in prompt, "text-after" in prompt

    def _call_style(self) -> CallStyle | None:
        styles = [
            CallStyle(text_arguments=text, null_content=null, short_ids=short)
            for short in (False, True)
            for text in (False, True)
            for null in (False, True)
        ]
        style = next(filter(self._shows_calls, styles), None)
        if style is None:
            return None

        # Given an empty string, some templates write an empty turn after the call.
        with_null = evolve(style, null_content=True)
        shorter = len(self._render(_tool_loop(with_null))) < len(self._render(_tool_loop(style)))
        if shorter and self._shows_calls(with_null):
            style = with_null

        return evolve(
            style,
            text_beside_calls=self._shows_text_beside_calls(style),
            parallel=self._shows_calls(style, count=2),
        )

    def _shows_text_beside_calls(self, style: CallStyle) -> bool:
        """Some templates refuse text together with reasoning, and some put it after the result."""
        question, reply, result = _tool_loop(style)
        reply = {**reply, "content": "first-answer", "reasoning_content": "first-thought"}
        before, shown, after = self._render([question, reply, result]).partition("result-0")
        return bool(shown) and "place-0" in before and "first-answer" not in after

    def _shows_calls(self, style: CallStyle, *, count: int = 1) -> bool:
        prompt = self._render(_tool_loop(style, count))
        shown = all(f"place-{i}" in prompt and f"result-{i}" in prompt for i in range(count))
        encoded_twice = r"\"place-0\"" in prompt
        as_python = "{'place': 'place-0'}" in prompt
        return shown and not encoded_twice and not as_python

    def _shows(self, messages: Sequence[Message]) -> bool:
        prompt = self._render(messages)
        return all((message["content"] or "") in prompt for message in messages)

    def _render(self, messages: Sequence[Message]) -> str:
        try:
            return self._template.render(messages, self._tools, {})
        except RequestError:
            return ""


def _tool_loop(style: CallStyle, count: int = 1) -> list[Message]:
    calls = []
    results = []
    for i in range(count):
        call_id = f"call{i:05}" if style.short_ids else f"call_{i:024}"
        arguments = f'{{"place": "place-{i}"}}' if style.text_arguments else {"place": f"place-{i}"}
        function = {"name": "look_up", "arguments": arguments}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append(_message("tool", f"result-{i}", tool_call_id=call_id, name="look_up"))

    content = None if style.null_content else ""
    return [_QUESTION, _message("assistant", content, tool_calls=calls), *results]
