from xllm.cli import main

main()
