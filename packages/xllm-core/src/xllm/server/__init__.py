"""The HTTP server. Each API is a module of `protocols`, and `handler` runs any of them."""
