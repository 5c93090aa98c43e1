"""Token ids in, token events out: scheduling, the KV pages, and running steps on a backend."""
