"""The limits on a schema, and the error that refuses one."""

MAX_STEPS = 500_000
"""Units of work for one schema. Each takes a few microseconds."""
MAX_NESTING = 200
"""Arrays and objects inside each other, not counting recursion."""
MAX_COMPOSITION = 50
"""`allOf`, `anyOf`, `oneOf` and the like inside each other, and groups in a pattern."""
MAX_CASES = 256
"""The cases into which keywords that multiply each other may split one value."""
MAX_COUNT = 1_000_000
"""The greatest length or repetition that a grammar counts to."""


class SchemaError(ValueError):
    """A schema that is malformed or cannot be enforced."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(f"{path}: {reason}")


class Budget:
    """The work that is left for one schema."""

    def __init__(self) -> None:
        self.left = MAX_STEPS
        self.place: object = "#"
        """What is being worked on, to take the blame."""

    def spend(self, steps: int = 1) -> None:
        self.left -= steps
        if self.left < 0:
            reason = f"the schema is too large or too intricate: it takes over {MAX_STEPS} steps"
            raise SchemaError(str(self.place), reason)
