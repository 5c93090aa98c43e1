"""Speculative decoding: guess some tokens cheaply, and have the model check them all in one step.

A guess stands only if it is the very token that the model samples there, with the same noise,
penalties and grammar. So guesses decide how soon the output comes, and never what it is.
"""
