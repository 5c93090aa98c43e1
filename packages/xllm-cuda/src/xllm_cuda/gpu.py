"""What the choice of kernels and tiles needs to know of a GPU."""

from attrs import frozen


@frozen
class Gpu:
    """One GPU's kind and size."""

    architecture: int
    """The compute capability without its dot, such as 90."""
    processors: int
    """Streaming multiprocessors."""

    @property
    def has_fp8(self) -> bool:
        """Whether its tensor cores multiply FP8."""
        return self.architecture >= 89

    @property
    def is_hopper_class(self) -> bool:
        """Whether it has 227 KB of shared memory for a program. Others have at least 99 KB."""
        return self.architecture // 10 in (9, 10)

    @property
    def full_grid(self) -> int:
        """How many programs it takes to keep its memory busy."""
        return 2 * self.processors
