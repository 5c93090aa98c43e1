"""Integer arithmetic for sizes."""


def ceil_div(count: int, unit: int) -> int:
    """How many units it takes to hold `count`."""
    return (count + unit - 1) // unit


def power_above(count: int, base: int = 2, least: int = 1) -> int:
    """The first of `least`, `least * base` and so on that is at least `count`."""
    while least < count:
        least *= base
    return least
