"""The columns of the state plan, as constants that kernels can read."""

import triton.language as tl

from xllm.backend import state_plan

EARLIER = tl.constexpr(state_plan.EARLIER)
LATER = tl.constexpr(state_plan.LATER)
SNAPSHOT = tl.constexpr(state_plan.SNAPSHOT)
SOURCE = tl.constexpr(state_plan.SOURCE)
REPLAYED = tl.constexpr(state_plan.REPLAYED)
TARGET = tl.constexpr(state_plan.TARGET)
SETTLED = tl.constexpr(state_plan.SETTLED)
REPLAY_SNAPSHOT = tl.constexpr(state_plan.REPLAY_SNAPSHOT)
REPLAY_SNAPSHOT_AFTER = tl.constexpr(state_plan.REPLAY_SNAPSHOT_AFTER)
COLUMNS = tl.constexpr(state_plan.COLUMNS)
