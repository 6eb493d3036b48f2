"""Progress on standard error: a live bar in a terminal, and plain lines that suit a log too."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console


class Progress:
    """One bar that shows the current step."""

    def __init__(self, display: bars.Progress) -> None:
        self._display = display

    def start(self, step: str, total: int | None = None) -> None:
        """Replace the bar with one for `step`, which has `total` units of work if that is known."""
        for finished in self._display.task_ids:
            self._display.remove_task(finished)
        self._display.add_task(step, total=total)

    def advance(self, units: int) -> None:
        """Count work done in the current step."""
        self._display.advance(self._display.task_ids[0], units)

    def log(self, line: str) -> None:
        """Print a line that stays."""
        self._display.console.out(line, highlight=False)


@contextmanager
def show_progress(enabled: bool) -> Iterator[Progress]:
    """Yield a `Progress`, which prints nothing unless `enabled`."""
    console = Console(stderr=True, quiet=not enabled)
    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not (enabled and console.is_terminal),
    ) as display:
        yield Progress(display)
