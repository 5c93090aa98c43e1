"""How a reply is constrained while it is sampled, and how its text is parsed."""

from collections.abc import Mapping
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from attrs import evolve

from xllm.config import EngineConfig
from xllm.engine.client import EngineClient, Handle
from xllm.engine.protocol import ConstraintFacts, HoldConstraint, ReasoningRule
from xllm.errors import RequestError
from xllm.frontend.text.conversation import ChatOptions
from xllm.frontend.text.escaping import check_unicode
from xllm.frontend.text.grammar import Grammar, requested_grammar
from xllm.frontend.text.harmony import HarmonyParser
from xllm.frontend.text.reasoning import HARMONY, ReasoningParser, reasoning_format
from xllm.frontend.text.reply import Markup
from xllm.frontend.text.tokenizer import Tokenizer
from xllm.frontend.text.tool_formats import BARE, HERMES, tool_format
from xllm.frontend.text.tool_grammar import tool_grammar
from xllm.frontend.text.tool_parser import ToolParser
from xllm.params import SamplingParams

Function = Mapping[str, Any]
HeldConstraint = Handle[ConstraintFacts]

_NEVER_REACHED = 2**62  # a thinking budget that a message can still carry


class ReplyPlanner:
    """Picks a request's constraint and parsers. Thread-safe, and may be slow."""

    def __init__(self, config: EngineConfig, tokenizer: Tokenizer, engine: EngineClient) -> None:
        template = tokenizer.chat_template
        self.tool_format = tool_format(config.tool_call_parser, template)
        self._reasoning_format = reasoning_format(config.reasoning_parser, template)
        self._tokenizer = tokenizer
        self._engine = engine
        self._unsubmitted: WeakValueDictionary[object, HeldConstraint] = WeakValueDictionary()

    def for_completion(self, params: SamplingParams) -> HeldConstraint | None:
        return self._constrain(params, requested_grammar(params), None)

    def for_chat(
        self, prompt: str, params: SamplingParams, options: ChatOptions, functions: list[Function]
    ) -> tuple[Markup, HeldConstraint | None]:
        grammar = requested_grammar(params)
        if functions and grammar and params.json_schema is None:
            raise RequestError(grammar.field, "cannot be combined with tools")
        if functions and (grammar or options.forced):
            grammar = _call_grammar(functions, options, params)
        begun = self._begun_reasoning(prompt, options)
        reasoning = self._reasoning_rule(prompt, params, grammar, already_open=begun is not None)
        constraint = self._constrain(params, grammar, reasoning)

        # Under a grammar, a space comes first only if the grammar asks for it.
        markup = Markup(starts_text=grammar is None and _starts_message(options))
        if functions:
            form = BARE if grammar else self.tool_format or HERMES
            schemas = {function["name"]: function.get("parameters") for function in functions}
            markup = evolve(
                markup,
                tools=partial(ToolParser, form, schemas),
                parallel_tool_calls=options.several_calls,
                markers=form.markers,
            )
        if reasoning and (constraint is None or constraint.facts.may_reason):
            markup = self._with_reasoning(markup, begun)
        return markup, constraint

    def _begun_reasoning(self, prompt: str, options: ChatOptions) -> str | None:
        """The reasoning so far, if the prompt ends inside it. Only a prefill gives it any text."""
        begun = self._reasoning_format.unclosed(prompt) if self._reasoning_format else None
        if begun is None:
            return None
        if not begun.strip():
            return ""
        in_earlier_turn = _starts_message(options) or self._tokenizer.count_control_tokens(begun)
        return None if in_earlier_turn else begun

    def _reasoning_rule(
        self, prompt: str, params: SamplingParams, grammar: Grammar | None, *, already_open: bool
    ) -> ReasoningRule | None:
        """`None` if the reply cannot start with reasoning."""
        form = self._reasoning_format
        if form is None:
            return None

        is_turned_off = prompt.rstrip().endswith(form.closer)
        if grammar and is_turned_off:
            return None
        budget = params.thinking_token_budget
        return ReasoningRule(
            opener=form.opener,
            closer=form.closer + form.answer_header if grammar else form.closer,
            already_open=already_open,
            budget=None if budget is None else min(budget, _NEVER_REACHED),
        )

    def _with_reasoning(self, markup: Markup, begun: str | None) -> Markup:
        form = self._reasoning_format
        assert form
        kind = HarmonyParser if form is HARMONY else partial(ReasoningParser, form)
        parser = partial(kind, already_open=begun is not None, midway=bool(begun))
        return evolve(markup, reasoning=parser, markers=markup.markers + form.markers)

    def _constrain(
        self, params: SamplingParams, grammar: Grammar | None, reasoning: ReasoningRule | None
    ) -> HeldConstraint | None:
        if grammar is None and (reasoning is None or reasoning.budget is None):
            return None
        question = HoldConstraint(reasoning=reasoning)
        if grammar:
            _check_ending(grammar, params)
            question = evolve(question, **grammar._asdict())
        if params.beam_width and params.choice:
            question = evolve(question, lark=None, catalogue=tuple(params.choice))

        key = (id(params), question)  # the prompts of one call send their grammar once
        constraint = self._unsubmitted.get(key)
        if constraint is None:
            check_unicode(question.lark or "".join(question.catalogue), question.field)
            constraint = self._engine.hold(question)
            self._unsubmitted[key] = constraint
        return constraint


def _check_ending(grammar: Grammar, params: SamplingParams) -> None:
    for name in ("min_tokens", "ignore_eos"):
        if getattr(params, name):
            reason = "which decides where the output ends"
            raise RequestError(name, f"cannot be combined with {grammar.field}, {reason}")


def _call_grammar(
    functions: list[Function], options: ChatOptions, params: SamplingParams
) -> Grammar:
    """The grammar of a call or, unless a call is forced, of an answer in the request's schema."""
    names = [tool["function"]["name"] for tool in options.tools or ()]
    indexed = {names.index(function["name"]): function for function in functions}
    answer = None if options.forced else params.json_schema
    return tool_grammar(indexed, several_calls=options.several_calls, answer=answer)


def _starts_message(options: ChatOptions) -> bool:
    """Whether the reply is a new message, and not the rest of the conversation's last."""
    variables = options.chat_template_kwargs or {}
    continues = variables.get("continue_final_message")
    return bool(variables.get("add_generation_prompt", not continues))
