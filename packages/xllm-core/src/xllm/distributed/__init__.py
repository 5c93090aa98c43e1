"""One model on several processes, a rank for each device. Rank 0 schedules, and the others repeat its steps."""
