"""Builds native code with CMake, and runs pytest on it under AddressSanitizer."""

import os
import subprocess
import sys
from pathlib import Path

import pybind11

ROOT = Path(__file__).resolve().parents[1]


def build_module(source, folder, **options):
    defaults = {
        "CMAKE_BUILD_TYPE": "None",
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    defines = [f"-D{name}={value}" for name, value in (defaults | options).items()]
    for step in (
        ["-S", source, "-B", folder, *defines],
        ["--build", folder, "--parallel", str(os.cpu_count())],
    ):
        subprocess.run(
            [sys.executable, "-m", "cmake", *step], check=True, stdout=subprocess.DEVNULL
        )


def run_pytest(folder, *arguments, **options):
    """The modules in `folder` can be imported."""
    # The sanitizer must load first, and needs the C++ runtime there to intercept exceptions.
    preload = [
        subprocess.check_output(["c++", f"-print-file-name={library}"], text=True).strip()
        for library in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(preload),
        # Python allocates so often that noting where, and holding much back, would double the time.
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
        "PYTHONPATH": os.pathsep.join([str(folder), *sys.path]),
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, text=True, **options)
