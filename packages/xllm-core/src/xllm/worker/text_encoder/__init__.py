"""The worker of a text encoder, which has no KV cache and does not sample."""
