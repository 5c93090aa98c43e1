"""What numba lacks for writing kernels: pointers, explicit vectors, register tiles and atomics."""
