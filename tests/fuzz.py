"""Fuzzes the CPU kernels at length, under AddressSanitizer and UBSan.

Any arguments go to pytest. This file is also the plugin that gives the tests the sanitised build.
"""

import importlib.util
import sys
from importlib.machinery import EXTENSION_SUFFIXES

from hypothesis import settings

from tests.sanitizers import ROOT, build_module, run_pytest

BUILD = ROOT / "build" / "sanitized"
FLAGS = "-O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
FLAGS += " -Dflatten=noinline"  # Instrumented, one flattened kernel takes many minutes to compile.


def pytest_load_initial_conftests():
    path = BUILD / f"_C{EXTENSION_SUFFIXES[0]}"
    spec = importlib.util.spec_from_file_location("univfast._C", path)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def pytest_configure():
    settings.register_profile("long", settings.default, max_examples=400)
    settings.load_profile("long")


if __name__ == "__main__":
    build_module(ROOT, BUILD, UNIVFAST_CUDA="OFF", CMAKE_CXX_FLAGS=FLAGS)
    arguments = sys.argv[1:] or ["-n", "auto", "tests/ops/test_fuzz.py"]
    sys.exit(run_pytest(BUILD, "-p", "tests.fuzz", *arguments).returncode)
