"""Progress on standard error: a live bar in a terminal, and plain lines that suit a log too."""

import time
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from univfast.common.forecast import Forecast, rough_duration

_FIRST_LINE_SECONDS, _LEAST_SECONDS_BETWEEN_LINES = 10, 30


class Progress:
    """One bar that shows the current step, and the time left for it or for the jobs expected."""

    def __init__(self, display: bars.Progress) -> None:
        self._display = display
        self._forecast: Forecast | None = None
        self._job: Hashable = None
        self._later = 0
        self._next_line = 0.0

    def start(self, step: str, total: int | None = None) -> None:
        """Replace the bar with one for `step`, which has `total` units of work if that is known."""
        for finished in self._display.task_ids:
            self._display.remove_task(finished)
        self._display.add_task(step, total=total, time_left=self.time_left)

    def advance(self, units: int) -> None:
        """Count work done in the current step."""
        self._display.advance(self._display.task_ids[0], units)
        if self._forecast is None:
            return
        self._forecast.count(self._job, units)
        # Without a bar, ever fewer lines say it: a run of a day gets about thirty.
        if self._display.disable and time.monotonic() >= self._next_line:
            seconds = self._forecast.seconds_left()
            self._next_line = time.monotonic() + max(_LEAST_SECONDS_BETWEEN_LINES, seconds / 4)
            if seconds >= _FIRST_LINE_SECONDS:
                self.log(f"{self._display.tasks[0].description}, {self.time_left()}")

    def skip(self, units: int, left: int) -> None:
        """Count units that took no work, after which the current job has `left`."""
        self._display.advance(self._display.task_ids[0], units)
        if self._forecast:
            self._forecast.limit(self._job, left + self._later)

    def expect(self, jobs: Mapping[Hashable, tuple[int, float]]) -> None:
        """Name the jobs to come, each with its units and the least seconds that one takes."""
        self._forecast = Forecast(jobs)
        self._next_line = time.monotonic() + _FIRST_LINE_SECONDS

    @contextmanager
    def job(self, job: Hashable, later: int = 0) -> Iterator[None]:
        """Within this, the units that are counted are that job's. It has `later` more after."""
        self._job, self._later = job, later
        yield
        self.skip(0, left=0)
        self._job = None

    def time_left(self) -> str:
        """For all the jobs expected, in words; empty if there are none."""
        seconds = self._forecast.seconds_left() if self._forecast else 0
        return f"about {rough_duration(seconds)} left" if seconds else ""

    def log(self, line: str) -> None:
        """Print a line that stays."""
        self._display.console.out(line, highlight=False)


class _TimeLeft(bars.TimeRemainingColumn):
    def render(self, task: bars.Task) -> Text:
        whole = task.fields["time_left"]()
        return Text(whole, "progress.remaining") if whole else super().render(task)


@contextmanager
def show_progress(enabled: bool) -> Iterator[Progress]:
    """Yield a `Progress`, which prints nothing unless `enabled`."""
    console = Console(stderr=True, quiet=not enabled)
    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        _TimeLeft(),
        console=console,
        transient=True,
        disable=not (enabled and console.is_terminal),
    ) as display:
        yield Progress(display)
