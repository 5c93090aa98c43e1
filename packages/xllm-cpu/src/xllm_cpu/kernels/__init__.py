"""One op in each file: its kernels, and the object that launches them.

Activations are float32. No row's result depends on which other rows are computed with it.
"""
