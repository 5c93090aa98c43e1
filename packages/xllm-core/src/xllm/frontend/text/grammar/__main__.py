"""Runs the sandbox's program."""

from xllm.frontend.text.grammar.trial import main

main()
