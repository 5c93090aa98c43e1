"""The ops: each file has an op's kernels, and the object that launches them.

Activations are float32. No row's result depends on which other rows are computed with it.
"""
