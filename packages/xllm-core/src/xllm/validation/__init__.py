"""`xllm backend validate`: tests and timings of a backend on its hardware, on random weights."""
