"""The bookkeeping of the KV cache: pages, cache groups and the prefix cache."""
