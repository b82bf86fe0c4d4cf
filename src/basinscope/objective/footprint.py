"""How large a model is. Every rule that treats a large model differently reads this."""

from dataclasses import dataclass

LARGE_MODEL, _SMALL_MODEL = 10**7, 10**6


@dataclass(frozen=True)
class Footprint:
    """Numbers of weights and bytes of activations: measures of the work that need no timing."""

    trainable: int
    frozen: int
    bytes_per_example: int = 1  # Of the widest activation, once a pass has shown it.

    @property
    def is_small(self) -> bool:
        """Whether the guard can afford several directions."""
        return self.trainable <= _SMALL_MODEL

    @property
    def is_large(self) -> bool:
        """Whether the guard must make do with one example."""
        return self.trainable + self.frozen > LARGE_MODEL

    @property
    def has_large_base(self) -> bool:
        """Whether the frozen weights are too many to copy into each point."""
        return self.frozen > LARGE_MODEL

    def examples_within(self, size: int, least: int = 1) -> int:
        """How many examples keep the widest activation within `size` bytes."""
        return max(size // self.bytes_per_example, least)
