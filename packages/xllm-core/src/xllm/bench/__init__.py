"""What `xllm bench` runs."""
