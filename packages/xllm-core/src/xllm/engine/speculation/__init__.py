"""Speculative decoding: draft some tokens cheaply, and have the model verify them in one step.

A draft token is accepted only if it is the very token that the model samples there, with the same
noise, penalties and grammar. So drafts decide how soon the output comes, and never what it is.
"""
