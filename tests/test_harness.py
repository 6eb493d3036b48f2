"""The suite ends, with the same outcome, however it is started."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

TESTS = """
import ctypes, os, shutil, signal, pytest

def test_interrupt():
    with pytest.raises(KeyboardInterrupt):
        os.kill(os.getpid(), signal.SIGINT)
        signal.pause()

def test_width():
    assert shutil.get_terminal_size().columns == 100

def test_stuck_in_python():
    signal.pause()

def test_stuck_in_native_code_with_the_gil():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    ctypes.PyDLL(None).sleep(1000)
"""


def test_a_background_run_is_interruptible_and_outlives_no_stuck_test(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    (tmp_path / "test_planted.py").write_text(TESTS)
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "pytest_timeout", "--timeout=2"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN),
    )
    assert (run.returncode, run.stdout[:3]) == (1, "..F")
    assert "in test_stuck_in_native_code_with_the_gil" in run.stderr


def test_every_test_has_a_time_limit(pytestconfig):
    assert float(pytestconfig.getini("timeout")) > 0
