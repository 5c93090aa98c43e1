"""HTTP. Each protocol is one module with a request body and a reply; `exchange` runs any of them."""
