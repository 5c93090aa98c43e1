"""From the plain description of a constraint to the object that masks a sequence's tokens."""

from xllm.engine.messages import Constraint
from xllm.engine.protocol import ConstraintFacts, EngineInfo, HoldConstraint, ReasoningRule
from xllm.frontend.text.grammar import Grammar, GrammarCompiler
from xllm.frontend.text.reasoning import ReasoningFormat
from xllm.frontend.text.thinking import ThinkingConstraint, ThinkingTokens
from xllm.frontend.text.tokenizer import Tokenizer


class ConstraintBuilder:
    """Builds the constraints of one model. Thread-safe, and may be slow."""

    def __init__(self, tokenizer: Tokenizer, info: EngineInfo) -> None:
        self.grammars = GrammarCompiler(tokenizer, info.vocab_size, info.eos_tokens)
        self._tokenizer = tokenizer
        self._info = info
        self._by_format: dict[ReasoningFormat, ThinkingTokens] = {}

    def build(self, wanted: HoldConstraint) -> tuple[Constraint | None, ConstraintFacts]:
        answer: Constraint | None = None
        if wanted.catalogue:
            answer = self.grammars.catalogue(wanted.catalogue)
        elif wanted.lark is not None:
            answer = self.grammars.compile(Grammar(wanted.field, wanted.lark, wanted.may_be_gbnf))

        rule = wanted.reasoning
        if rule is None:
            return answer, ConstraintFacts(may_reason=False)
        tokens = self._thinking_tokens(rule)
        if answer and not rule.already_open and not tokens.can_open_before(answer):
            return answer, ConstraintFacts(may_reason=False)

        constraint = ThinkingConstraint(
            tokens, already_open=rule.already_open, budget=rule.budget, answer=answer
        )
        return constraint, ConstraintFacts(may_reason=True)

    def _thinking_tokens(self, rule: ReasoningRule) -> ThinkingTokens:
        form = ReasoningFormat(rule.opener, rule.closer)
        if form not in self._by_format:
            info = self._info
            tokens = ThinkingTokens(form, self._tokenizer, info.vocab_size, info.eos_tokens)
            self._by_format[form] = tokens
        return self._by_format[form]
