"""How long a series of jobs will still take."""

import time
from collections.abc import Hashable, Mapping

_STEADYING_UNITS = 100  # Lest the cost of starting be taken for that of every unit.


class Forecast:
    """Each job has some units of work, of which a part is known to take so many seconds each.

    All else that has taken time so far is spread over the units, and expected again for the rest.
    """

    def __init__(self, jobs: Mapping[Hashable, tuple[int, float]]) -> None:
        self._left = {job: units for job, (units, _) in jobs.items()}
        self._seconds = {job: seconds for job, (_, seconds) in jobs.items()}
        self._started, self._units_done, self._seconds_known = time.monotonic(), 0, 0.0

    def count(self, job: Hashable, units: int) -> None:
        """Take note of work that was done."""
        if job in self._left:
            self.limit(job, self._left[job] - units)
            self._units_done += units
            self._seconds_known += units * self._seconds[job]

    def limit(self, job: Hashable, units: int) -> None:
        """Take note that at most so many units are left, since the others took no work."""
        if job in self._left:
            self._left[job] = max(0, min(self._left[job], units))

    def seconds_left(self) -> float:
        unexplained = time.monotonic() - self._started - self._seconds_known
        extra = unexplained / (self._units_done + _STEADYING_UNITS)
        return sum(
            units * max(self._seconds[job] + extra, self._seconds[job] / 2)
            for job, units in self._left.items()
        )


def rough_duration(seconds: float) -> str:
    if seconds < 55:
        return f"{max(5, 5 * round(seconds / 5))} s"
    if seconds < 5 * 60:
        return f"{round(seconds / 30) / 2:g} min"
    return f"{round(seconds / 60)} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"
