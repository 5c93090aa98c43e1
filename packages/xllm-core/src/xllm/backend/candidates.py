"""Several kernels for one op, of which the start-up check picks the fastest right one."""

from collections.abc import Callable, Mapping
from typing import Any

from attrs import field, frozen


@frozen(eq=False)
class Candidates:
    """What any op's hook may return in place of the op.

    Where `Target.batch_invariant` is set nothing is timed: the first right kernel serves every
    number of rows.
    """

    kernels: Mapping[str, Callable[[], Any]]
    """By name, the usual choice first. Each makes the op, or returns `None` to decline.

    They are called before the next weight is read, and only the chosen ones once the verdict is
    cached. A kernel that raises while it is checked, as on a device that lacks it, is passed over.
    """
    share_weights: bool = field(default=False, kw_only=True)
    """Whether the ops hold the same device memory, so that keeping several costs nothing.

    Calls with few rows and with many may then go to different ones. Only `__call__` is shared out
    in this way, by the length of its first argument.
    """

    def first(self) -> Any:
        """The op of the first kernel that does not decline, or `None`."""
        ops = (make() for make in self.kernels.values())
        return next((op for op in ops if op is not None), None)
