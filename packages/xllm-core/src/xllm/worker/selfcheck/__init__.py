"""The start-up check: a backend's ops and graphs against the reference, in the model's shapes.

The conformance kit builds on its comparisons.
"""
