"""A pytest plugin that leaves out each barrier of the CUDA kernels in turn, and requires a race.

When a test's call reaches a barrier that has not yet been caught, the call is made again without
it. The race detector ends that launch with an error, and the test then goes on.
"""

import re
import threading

import _emulation
import pytest

from tests.sanitizers import ROOT
from univfast.ops import backends

BARRIER = re.compile(r"\b(__syncthreads|__syncwarp|sync_team)\(\);")

barriers = [
    (str(source), number)
    for source in sorted(ROOT.glob("csrc/*/*.cu*"))
    for number, line in enumerate(source.read_text().splitlines(), 1)
    if BARRIER.search(line) and source.name != "cuda_ptx.cuh"  # The emulation replaces that.
]
reached, caught = set(), {}


def races_without(barrier, call):
    _emulation.skip_barrier(barrier)
    try:
        call()
    except RuntimeError as error:
        if "CUDA error: race" not in str(error):
            raise
        return True
    finally:
        _emulation.skip_barrier(("", 0))
        _emulation.take_reached_barriers()
    return False


@pytest.fixture(autouse=True)
def _leave_out_barriers(monkeypatch, request):
    plain, lock = backends.run, threading.Lock()

    def try_each(*arguments):
        result = plain(*arguments)
        untried = _emulation.take_reached_barriers() - caught.keys()
        reached.update(untried)
        for barrier in untried:
            if races_without(barrier, lambda: plain(*arguments)):
                caught[barrier] = request.node.name
        return plain(*arguments) if untried else result  # The trials have spoiled the outputs.

    def run(*arguments):
        with lock:  # A barrier is left out for all threads.
            return try_each(*arguments)

    monkeypatch.setattr(backends, "run", run)


def verdict(barrier):
    if barrier in caught:
        return f"caught by {caught[barrier]}"
    return "FAILED: no race without it" if barrier in reached else "FAILED: no test reaches it"


def pytest_sessionfinish(session):
    assert reached <= set(barriers), "the kernels have a barrier that BARRIER does not match"
    if len(caught) < len(barriers):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section(f"{len(caught)} of {len(barriers)} barriers caught")
    for file, line in barriers:
        terminalreporter.line(f"{file.removeprefix(f'{ROOT}/')}:{line} {verdict((file, line))}")
