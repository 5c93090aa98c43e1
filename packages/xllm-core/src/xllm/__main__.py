"""`python -m xllm`, which is the `xllm` command."""

from xllm.cli import main

main()
