"""A module for each HTTP API: its request body and its reply."""
