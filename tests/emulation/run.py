"""Runs the op tests on the emulated CUDA kernels, as on a T4. Any arguments go to pytest."""

import sys
from pathlib import Path

from tests.sanitizers import ROOT, build_module, run_pytest

BUILD = ROOT / "build" / "emulation"

if __name__ == "__main__":
    build_module(Path(__file__).parent, BUILD)
    sys.exit(run_pytest(BUILD, "--emulate=sm_75", "tests/ops", *sys.argv[1:]).returncode)
