"""The time left, on a clock that the tests move."""

import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from univfast.common import forecast, progress
from univfast.common.forecast import Forecast, rough_duration
from univfast.common.progress import show_progress


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=time.monotonic(), monotonic=lambda: clock.now)
    monkeypatch.setattr(forecast, "time", clock)
    monkeypatch.setattr(progress, "time", clock)
    return clock


@given(fast=st.floats(0, 0.01), slow=st.floats(0.01, 1), decoding=st.floats(0, 0.1))
def test_a_fast_job_foretells_a_slow_one(clock, fast, slow, decoding):
    jobs = Forecast({"fast": (2000, fast), "slow": (2000, slow), "cached": (2000, slow)})
    clock.now += 2000 * (fast + decoding)
    jobs.count("fast", 2000)
    jobs.limit("cached", 0)
    assert jobs.seconds_left() == pytest.approx(2000 * (slow + decoding), rel=0.05)


@pytest.mark.parametrize(("seconds", "lines"), [(5, 0), (120, 4), (86_400, 28)])
def test_a_log_gets_few_lines(clock, capsys, seconds, lines):
    with show_progress(True) as shown:
        shown.expect({"job": (10_000, seconds / 10_000)})
        shown.start("features", 10_000)
        with shown.job("job"):
            for _ in range(10_000):
                clock.now += seconds / 10_000
                shown.advance(1)
        assert shown.time_left() == ""
    told = capsys.readouterr().err.splitlines()
    assert len(told) == pytest.approx(lines, rel=0.1)
    assert told[:1] == [f"features, about {rough_duration(seconds - 10)} left"][:lines]


def test_a_terminal_shows_the_whole_runs_time(clock, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with show_progress(True) as shown:
        shown.expect({"first": (10, 1.0), "second": (10, 59.0)})
        shown.start("features", 10)
    assert "about 10 min left" in capsys.readouterr().err


def test_durations_are_rounded_as_people_say_them():
    said = [rough_duration(seconds) for seconds in (0.1, 42, 58, 95, 1000, 9000)]
    assert said == ["5 s", "40 s", "1 min", "1.5 min", "17 min", "2.5 h"]
