"""Runs the op tests on the emulated CUDA kernels, then proves that they can fail.

Any arguments go to pytest, and skip the proof.
"""

import sys
from pathlib import Path
from typing import NamedTuple

from tests.sanitizers import ROOT, build_module, run_pytest

BUILD = ROOT / "build" / "emulation"
SOURCE = BUILD / "csrc"  # a copy, so that faults can be planted in it


class Fault(NamedTuple):
    name: str
    file: str
    removed: str
    tests: str
    symptom: str


FAULTS = [
    Fault(
        "a missing barrier",
        "topk/cuda_candidates.cuh",
        "__syncthreads();",
        "test_equals_a_stable_sort",
        "AssertionError",
    ),
    Fault(
        "a missing bounds guard",
        "topk/cuda.cu",
        "if (job() >= task.rows * task.parts) return;",
        "test_equals_a_stable_sort",
        "AddressSanitizer: heap-buffer-overflow",
    ),
]


def build(fault=None):
    for original in (ROOT / "csrc").rglob("*.*"):
        name, text = original.relative_to(ROOT / "csrc"), original.read_text()
        if fault and name.as_posix() == fault.file:
            assert fault.removed in text, f"{name} no longer has {fault.removed}"
            text = text.replace(fault.removed, "", 1)
        copy = SOURCE / name
        if not copy.exists() or copy.read_text() != text:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(text)
    build_module(Path(__file__).parent, BUILD, UNIVFAST_SOURCE=SOURCE)


def run_tests(*arguments, **options):
    return run_pytest(BUILD, "--emulate", "tests/ops", *arguments, **options)


def main():
    build()
    run_tests(*sys.argv[1:] or ["-n", "auto"]).check_returncode()
    for fault in [] if sys.argv[1:] else FAULTS:
        build(fault)
        result = run_tests("-x", "-k", fault.tests, capture_output=True)
        if result.returncode == 0 or fault.symptom not in result.stdout + result.stderr:
            sys.exit(f"{result.stdout}{result.stderr}\nThe emulation did not catch {fault.name}.")
        print(f"Caught {fault.name} in {fault.file}: {fault.symptom}")


if __name__ == "__main__":
    main()
