"""Tensor parallelism with a process for each device. Rank 0 schedules, and the others follow."""
