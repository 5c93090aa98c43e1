"""How a reply is constrained while it is sampled, and how its text is parsed."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

from attrs import evolve

from xllm.config import EngineConfig
from xllm.engine.admission import Admission
from xllm.engine.messages import Constraint
from xllm.errors import RequestError
from xllm.frontend.text.conversation import ChatOptions
from xllm.frontend.text.grammar import Grammar, GrammarCompiler, requested_grammar
from xllm.frontend.text.reasoning import ReasoningParser, reasoning_format
from xllm.frontend.text.reply import Markup
from xllm.frontend.text.thinking import ThinkingConstraint, ThinkingTokens
from xllm.frontend.text.tokenizer import Tokenizer
from xllm.frontend.text.tool_formats import BARE, HERMES, tool_format
from xllm.frontend.text.tool_grammar import tool_grammar
from xllm.frontend.text.tool_parser import ToolParser
from xllm.params import SamplingParams

Function = Mapping[str, Any]


class ReplyPlanner:
    """Picks a request's constraint and parsers. Thread-safe, and may be slow."""

    def __init__(self, config: EngineConfig, tokenizer: Tokenizer, admission: Admission) -> None:
        template = tokenizer.chat_template
        self.tool_format = tool_format(config.tool_call_parser, template)
        self.grammars = GrammarCompiler(tokenizer, admission.vocab_size, admission.eos_tokens)
        self._reasoning_format = reasoning_format(config.reasoning_parser, template)
        self._tokenizer = tokenizer
        self._admission = admission

    def for_completion(self, params: SamplingParams) -> Constraint | None:
        return self._compile(requested_grammar(params), params)

    def for_chat(
        self, prompt: str, params: SamplingParams, options: ChatOptions, functions: list[Function]
    ) -> tuple[Markup, Constraint | None]:
        grammar = requested_grammar(params)
        if functions and grammar and params.json_schema is None:
            raise RequestError(grammar.field, "cannot be combined with tools")
        if functions and (grammar or options.forced):
            grammar = _call_grammar(functions, options, params)
        answer = self._compile(grammar, params)

        # Under a grammar, a space comes first only if the grammar asks for it.
        markup = Markup(starts_text=answer is None and _starts_message(options))
        if functions:
            form = BARE if answer else self.tool_format or HERMES
            schemas = {function["name"]: function.get("parameters") for function in functions}
            markup = evolve(
                markup,
                tools=partial(ToolParser, form, schemas),
                parallel_tool_calls=options.several_calls,
                markers=form.markers,
            )
        return self._with_reasoning(markup, answer, prompt, params.thinking_token_budget)

    def _with_reasoning(
        self, markup: Markup, answer: Constraint | None, prompt: str, budget: int | None
    ) -> tuple[Markup, Constraint | None]:
        form = self._reasoning_format
        if form is None:
            return markup, answer

        ending = prompt.rstrip()
        already_open = ending.endswith(form.opener)
        if answer and not already_open:
            turned_off = ending.endswith(form.closer)
            if turned_off or not self._thinking_tokens.can_open_before(answer):
                return markup, answer  # the grammar holds from the first token

        parser = partial(ReasoningParser, form, already_open=already_open)
        markup = evolve(markup, reasoning=parser, markers=markup.markers + form)
        if answer is None and budget is None:
            return markup, None
        return markup, ThinkingConstraint(
            self._thinking_tokens, already_open=already_open, budget=budget, answer=answer
        )

    @cached_property
    def _thinking_tokens(self) -> ThinkingTokens:
        assert self._reasoning_format
        admission = self._admission
        return ThinkingTokens(
            self._reasoning_format, self._tokenizer, admission.vocab_size, admission.eos_tokens
        )

    def _compile(self, grammar: Grammar | None, params: SamplingParams) -> Constraint | None:
        if grammar is None:
            return None
        for name in ("min_tokens", "ignore_eos"):
            if getattr(params, name):
                reason = "which decides where the output ends"
                raise RequestError(name, f"cannot be combined with {grammar.field}, {reason}")
        return self.grammars.compile(grammar)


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
