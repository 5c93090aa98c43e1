"""The pool runs each task once, and each launch after the last, on any number of threads."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from xllm_cpu import pool
from xllm_cpu.jit.pointers import at
from xllm_cpu.launcher import Launcher

ROWS = 50
COLUMNS = 3


def stir(task, out, x):
    """Reads what other tasks wrote in the launch before, and shows if it runs twice."""
    for row in range(task.start, task.stop):
        others = at(x, ROWS - 1 - row)[0] + at(x, (row + 7) % ROWS)[task.column]
        at(out, row)[task.column] = (3 * at(out, row)[task.column] + others + 1) % 1_000_003


def stirred(threads, make_pool=pool.Pool):
    grids = random.Random(0)
    x, y = np.zeros((2, ROWS, COLUMNS), np.int64)
    launch = Launcher(threads, make_pool)
    with launch.record() as recording:
        for _ in range(60):
            grid = {
                "rows": grids.choice([0, 1, 2, 7, 13, ROWS]),
                "rows_per_task": grids.choice([1, 1, 4, ROWS]),
                "columns": grids.choice([1, COLUMNS]),
            }
            launch(stir, y, x, **grid)
            x, y = y, x

    tape = np.array(recording, np.int64)
    for length in range(1, len(tape) + 1):
        launch.pool.run(tape[:length].copy())
    launch.close()
    return x.tolist()


@pytest.mark.parametrize("threads", [2, 7, 40])
def test_threads_agree_with_one_thread(threads):
    expected = stirred(threads=1)

    assert np.all(expected)
    assert stirred(threads) == expected


def test_engines_take_turns_on_one_pool_in_the_middle_of_their_tapes(monkeypatch):
    monkeypatch.setattr(pool, "_TURN_SECONDS", 1e-5)
    held = pool.shared_pool(3)
    with ThreadPoolExecutor(3) as callers:
        results = list(callers.map(stirred, [3] * 3, [pool.shared_pool] * 3))

    assert pool.shared_pool(3) is held
    assert results == [stirred(threads=1)] * 3
