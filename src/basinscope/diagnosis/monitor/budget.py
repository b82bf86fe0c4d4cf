"""When a monitor can afford to measure the sharpness."""

from basinscope.runtime import timing

_SHARE_OF_TIME = 0.05
_MOST_SHARE = 0.07  # With the records that an alarm or the end of training calls for.


class TimeBudget:
    """Records are paid for in advance, from the time that training has taken."""

    def __init__(self) -> None:
        self.began, self.spent = timing.clock(), 0.0
        self.expected = 0.0  # The seconds of a record with the sharpness.

    @property
    def is_due(self) -> bool:
        return self._allows(_SHARE_OF_TIME)

    @property
    def has_room(self) -> bool:
        return self._allows(_MOST_SHARE)

    def _allows(self, share: float) -> bool:
        """It is asked at each step of training, so it does not wait for the device."""
        training = timing.clock() - self.began - self.spent
        return self.spent + self.expected <= share * training
