"""Draft heads: one decoder layer that drafts from the hidden states of the model it serves."""
