"""The bookkeeping of the KV cache: pages and the prefix cache."""
