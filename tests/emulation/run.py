"""Runs the op tests on the emulated CUDA kernels, then proves that they can fail.

Any arguments go to pytest, and skip the proof.
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pybind11

ROOT = Path(__file__).resolve().parents[2]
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
    cmake = [sys.executable, "-m", "cmake"]
    options = {
        "CMAKE_BUILD_TYPE": "None",
        "UNIVFAST_SOURCE": SOURCE,
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    defines = [f"-D{name}={value}" for name, value in options.items()]
    for step in (
        ["-S", Path(__file__).parent, "-B", BUILD, *defines],
        ["--build", BUILD, "--parallel", str(os.cpu_count())],
    ):
        subprocess.run([*cmake, *step], check=True, stdout=subprocess.DEVNULL)


def run_tests(*arguments, **options):
    # The sanitizer must load first, and needs the C++ runtime there to intercept exceptions.
    preload = [
        subprocess.check_output(["c++", f"-print-file-name={library}"], text=True).strip()
        for library in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(preload),
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONPATH": str(BUILD),
        "OMP_NUM_THREADS": "1",
    }
    pytest = [sys.executable, "-m", "pytest", "-q", "--capture=sys", "--emulate", "tests/ops"]
    return subprocess.run([*pytest, *arguments], cwd=ROOT, env=environment, text=True, **options)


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
