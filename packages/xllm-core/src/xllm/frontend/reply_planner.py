"""How a reply is constrained while it is sampled, and how its text is parsed."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from attrs import evolve

from xllm.config import EngineConfig
from xllm.engine.admission import Admission
from xllm.engine.messages import Constraint
from xllm.errors import RequestError
from xllm.frontend.text import reasoning
from xllm.frontend.text.conversation import ChatOptions
from xllm.frontend.text.grammar import Grammar, GrammarCompiler, requested_grammar
from xllm.frontend.text.reply import Markup
from xllm.frontend.text.thinking import ThinkingConstraint, Thought
from xllm.frontend.text.tokenizer import Tokenizer
from xllm.frontend.text.tool_formats import BARE, HERMES, tool_format
from xllm.frontend.text.tool_grammar import tool_grammar
from xllm.frontend.text.tool_parser import ToolParser
from xllm.params import SamplingParams


class ReplyPlanner:
    """Picks a request's grammar and parsers. Thread-safe, and may be slow."""

    def __init__(self, config: EngineConfig, tokenizer: Tokenizer, admission: Admission) -> None:
        self._tokenizer = tokenizer
        self._admission = admission
        self.tool_format = tool_format(config.tool_call_parser, tokenizer.chat_template)
        self._reasons = reasoning.marks_reasoning(config.reasoning_parser, tokenizer.chat_template)
        self.grammars = GrammarCompiler(tokenizer, admission.vocab_size, admission.eos_tokens)

    def for_completion(self, params: SamplingParams) -> Constraint | None:
        return self._compile(requested_grammar(params), params)

    def for_chat(
        self,
        prompt: str,
        params: SamplingParams,
        options: ChatOptions,
        functions: list[Mapping[str, Any]],
    ) -> tuple[Markup, Constraint | None]:
        markup, grammar, thought = Markup(), requested_grammar(params), None
        if functions:
            if grammar and params.json_schema is None:
                raise RequestError(grammar.field, "cannot be combined with tools")
            if grammar or options.forced:
                grammar = tool_grammar(
                    functions, options.several_calls, None if options.forced else params.json_schema
                )
            form = BARE if grammar else self.tool_format or HERMES
            parser = partial(
                ToolParser,
                form,
                {function["name"] for function in functions},
                options.several_calls,
            )
            markup = Markup(tools=parser, markers=form.openers + form.markers)
        if self._reasons:
            markup, thought = self._with_reasoning(markup, prompt, constrained=grammar is not None)
        constraint = self._compile(grammar, params)
        if constraint and thought:
            constraint = ThinkingConstraint(constraint, thought, self._admission.eos_tokens)
        return markup, constraint

    def _with_reasoning(
        self, markup: Markup, prompt: str, *, constrained: bool
    ) -> tuple[Markup, Thought | None]:
        markers, end = (reasoning.OPENER, reasoning.CLOSER), prompt.rstrip()
        opener, closer = map(self._tokenizer.token_id, markers)
        already_open = end.endswith(reasoning.OPENER)
        thought = None
        if opener is not None and closer is not None and not end.endswith(reasoning.CLOSER):
            thought = Thought(opener, closer, already_open)
        elif (
            constrained
        ):  # the grammar then holds from the first token, so all of the reply is the answer
            return markup, None
        parser = partial(reasoning.ReasoningParser, already_open=already_open)
        return evolve(markup, reasoning=parser, markers=markup.markers + markers), thought

    def _compile(self, grammar: Grammar | None, params: SamplingParams) -> Constraint | None:
        if grammar is None:
            return None
        if params.min_tokens or params.ignore_eos:
            conflict = "min_tokens" if params.min_tokens else "ignore_eos"
            raise RequestError(
                conflict,
                f"cannot be combined with {grammar.field}, which decides where the output ends",
            )
        return self.grammars.compile(grammar)
