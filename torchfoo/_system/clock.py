"""This module has a clock that leaves out pauses."""

import time

_LONGEST_STEP = 2.0


class Clock:
    """This clock counts the seconds for which its reader was awake.

    Read it at least every second while it matters. A longer gap means that the reader was suspended
    or blocked, which is nobody else's fault.
    """

    def __init__(self) -> None:
        self._elapsed = 0.0
        self._read_at = time.monotonic()

    def now(self) -> float:
        """Return the seconds since the clock was made, without long pauses."""
        real = time.monotonic()
        self._elapsed += min(real - self._read_at, _LONGEST_STEP)
        self._read_at = real
        return self._elapsed
