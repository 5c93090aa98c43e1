"""GGUF, llama.cpp's format, read as if it were the Transformers checkpoint that it came from."""
