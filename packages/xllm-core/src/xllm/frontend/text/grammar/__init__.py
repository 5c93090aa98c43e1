"""Structured output through llguidance: a request's grammar, compiled into a token mask.

llguidance can overflow its stack or run without end on a hostile grammar. So each new grammar is
tried in a sandbox process before this process compiles it.
"""

from xllm.frontend.text.grammar.compiler import GrammarCompiler
from xllm.frontend.text.grammar.source import Grammar, requested_grammar

__all__ = ["Grammar", "GrammarCompiler", "requested_grammar"]
