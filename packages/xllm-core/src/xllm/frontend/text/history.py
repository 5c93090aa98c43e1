"""Ways to reshape a conversation for a template. Each returns new messages.

The messages are already escaped, so the markers that are written here are real control tokens.
"""

import hashlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, groupby, takewhile
from typing import Any

from xllm.frontend.text.escaping import unmark
from xllm.frontend.text.template_traits import CallStyle, TemplateTraits
from xllm.frontend.text.tokenizer import Message
from xllm.frontend.text.tool_formats import ToolFormat, to_json

_ID_LENGTH = 9
_ACKNOWLEDGEMENT = {"role": "assistant", "content": "OK."}


def describe_tools(
    messages: list[Message], functions: Sequence[Mapping[str, Any]], form: ToolFormat
) -> list[Message]:
    """List the functions in the system message."""
    listing = "\n".join(map(to_json, functions))
    example = form.write("NAME", "{...}")
    text = f"You can call these functions:\n{listing}\n\nTo call one, write:\n{example}"

    first, *rest = messages
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *messages]


def spell_out_calls(messages: list[Message], form: ToolFormat) -> list[Message]:
    """Write calls into the assistant's text, and results into a user's."""
    spelled: list[Message] = []
    for are_results, group in groupby(messages, key=_is_result):
        if are_results:
            responses = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in group)
            spelled.append({"role": "user", "content": "\n".join(responses)})
        else:
            spelled += (_with_calls_as_text(message, form) for message in group)
    return spelled


def _with_calls_as_text(message: Message, form: ToolFormat) -> Message:
    lines = [message["content"]] if message["content"] else []
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else to_json(arguments)
        lines.append(form.write(call["function"]["name"], text))
    return {**_without_calls(message), "content": "\n".join(lines)}


def fit_system_messages(messages: list[Message], traits: TemplateTraits) -> list[Message]:
    """Join system messages that the template would lose, or move them into a user's message."""
    systems = list(filter(_is_system, messages))
    if not systems:
        return messages
    others = [message for message in messages if not _is_system(message)]
    system = _merged(systems)

    users = [i for i, message in enumerate(others) if message["role"] == "user"]
    if not traits.system:
        if users[:1] != [0]:
            return [{"role": "user", "content": system["content"]}, *others]
        return _prepend(system["content"], others, 0)
    if not traits.system_before_results and users and _is_result(messages[-1]):
        return _prepend(system["content"], others, users[-1])

    leading = len(list(takewhile(_is_system, messages)))
    loses_second = leading > 1 and not traits.several_systems
    loses_late = leading < len(systems) and not traits.late_system
    return [system, *others] if loses_second or loses_late else messages


def _prepend(text: str, messages: list[Message], index: int) -> list[Message]:
    changed = {**messages[index], "content": f"{text}\n\n{messages[index]['content']}"}
    return [*messages[:index], changed, *messages[index + 1 :]]


def alternate_roles(messages: list[Message]) -> list[Message]:
    """Drop empty replies, join neighbors of one role, and let the user speak first."""
    spoken = [message for message in messages[:-1] if not _is_empty_reply(message)]
    joined: list[Message] = []
    for role, group in groupby([*spoken, messages[-1]], key=lambda message: message["role"]):
        neighbors = list(group)
        joined += neighbors if role == "tool" else [_merged(neighbors)]

    first_turn = int(_is_system(joined[0]))
    if first_turn == len(joined) or joined[first_turn]["role"] != "user":
        joined.insert(first_turn, {"role": "user", "content": ""})
    return joined


def _merged(messages: list[Message]) -> Message:
    merged = {key: value for message in messages for key, value in message.items()}
    for key in merged.keys() & {"content", "reasoning_content"}:
        merged[key] = "\n\n".join(str(each[key]) for each in messages if each.get(key))
    if "tool_calls" in merged:
        merged["tool_calls"] = [call for each in messages for call in each.get("tool_calls", ())]
    return merged


def acknowledge_results(messages: list[Message]) -> list[Message]:
    """Let the assistant end each tool loop before the user speaks again."""
    acknowledged: list[Message] = []
    in_tool_loop = False
    for message in messages:
        if in_tool_loop and message["role"] == "user":
            acknowledged.append(_ACKNOWLEDGEMENT)
        acknowledged.append(message)
        in_tool_loop = _is_result(message) or "tool_calls" in message
    return acknowledged


def add_empty_reasoning(messages: list[Message]) -> list[Message]:
    """Give every reply a reasoning field."""
    return [
        {"reasoning_content": "", **message} if message["role"] == "assistant" else message
        for message in messages
    ]


def link_results(messages: list[Message]) -> list[Message]:
    """Give every call an id, and every result the id and the name of the call that it answers."""
    new_ids = (f"call{number:05}" for number in count())
    linked: list[Message] = []
    names: dict[str, str] = {}
    unanswered: deque[str] = deque()
    for message in messages:
        additions: dict[str, Any] = {}
        if "tool_calls" in message:
            calls = [
                {**call, "id": str(call.get("id") or next(new_ids))}
                for call in message["tool_calls"]
            ]
            names |= {call["id"]: call["function"]["name"] for call in calls}
            unanswered = deque(call["id"] for call in calls)
            additions["tool_calls"] = calls
        elif _is_result(message):
            next_in_order = unanswered.popleft() if unanswered else next(new_ids)
            call_id = str(message.get("tool_call_id") or next_in_order)
            additions["tool_call_id"] = call_id
            additions["name"] = message.get("name") or names.get(call_id, "unknown")
        linked.append({**message, **additions})
    return linked


def rename_calls(messages: list[Message], call_id: str) -> list[Message]:
    """Give calls and their results ids of this format, numbered through the conversation."""
    numbers = count()
    new_ids: dict[str, str] = {}

    def renamed(call: Mapping[str, Any]) -> Mapping[str, Any]:
        new_ids[call["id"]] = call_id.format(name=call["function"]["name"], number=next(numbers))
        return {**call, "id": new_ids[call["id"]]}

    def with_new_ids(message: Message) -> Message:
        if "tool_calls" in message:
            return {**message, "tool_calls": list(map(renamed, message["tool_calls"]))}
        if _is_result(message):
            old_id = message["tool_call_id"]
            return {**message, "tool_call_id": new_ids.get(old_id, old_id)}
        return message

    return list(map(with_new_ids, link_results(messages)))


def wrap_broken_arguments(messages: list[Message]) -> list[Message]:
    """Put arguments that are no JSON object into one."""

    def wrapped(call: Mapping[str, Any]) -> Mapping[str, Any]:
        arguments = call["function"]["arguments"]
        if isinstance(arguments, Mapping):
            return call
        return {**call, "function": {**call["function"], "arguments": {"arguments": arguments}}}

    return [
        {**message, "tool_calls": list(map(wrapped, message["tool_calls"]))}
        if "tool_calls" in message
        else message
        for message in messages
    ]


def fit_calls(messages: list[Message], style: CallStyle) -> list[Message]:
    """Give calls and results the shape that the template wants."""
    if style.short_ids:
        messages = list(map(_with_short_ids, link_results(messages)))
    if not style.parallel:
        messages = list(_one_call_a_turn(messages))

    fitted: list[Message] = []
    for message in messages:
        if "tool_calls" not in message or (message["content"] and style.text_beside_calls):
            fitted.append(message)
            continue
        if message["content"]:
            fitted.append(_without_calls(message))
        fitted.append({**message, "content": None if style.null_content else ""})
    return fitted


def _with_short_ids(message: Message) -> Message:
    if "tool_calls" in message:
        calls = [{**call, "id": _short_id(call["id"])} for call in message["tool_calls"]]
        return {**message, "tool_calls": calls}
    if _is_result(message):
        return {**message, "tool_call_id": _short_id(message["tool_call_id"])}
    return message


def _short_id(call_id: str) -> str:
    if len(call_id) == _ID_LENGTH:
        return call_id
    return hashlib.sha256(unmark(call_id).encode()).hexdigest()[:_ID_LENGTH]


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Parallel calls as one turn after another, each followed by its result."""
    position = 0
    while position < len(messages):
        message = messages[position]
        position += 1
        if len(message.get("tool_calls", ())) < 2:
            yield message
            continue

        start = position
        while position < len(messages) and _is_result(messages[position]):
            position += 1
        yield from _split_turn(*link_results([message, *messages[start:position]]))


def _split_turn(message: Message, *results: Message) -> Iterator[Message]:
    answers: dict[str, deque[Message]] = {}
    for result in results:
        answers.setdefault(result["tool_call_id"], deque()).append(result)

    for i, call in enumerate(message["tool_calls"]):
        turn = message if i == 0 else {"role": message["role"], "content": ""}
        yield {**turn, "tool_calls": [call]}
        if answers.get(call["id"]):
            yield answers[call["id"]].popleft()
    for unmatched in answers.values():
        yield from unmatched


def _without_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _is_empty_reply(message: Message) -> bool:
    return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message


def _is_result(message: Message) -> bool:
    return bool(message["role"] == "tool")


def _is_system(message: Message) -> bool:
    return bool(message["role"] == "system")
