"""Builds the release's x86-64 wheels into dist/ without containers, and checks the first.

The Pythons, the CUDA architectures and the check are those of cibuildwheel in pyproject.toml.
The compilers and an old C library come from conda-forge, through micromamba.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZipFile

ROOT = Path(__file__).resolve().parents[1]
BUILD, DIST = ROOT / "build" / "wheels", ROOT / "dist"
RELEASE = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["cibuildwheel"]
PLATFORM = "manylinux_2_28_x86_64"  # as torch's own wheels
TOOLCHAIN = "cuda-nvcc=12.8", "gxx_linux-64=13", "sysroot_linux-64=2.28", "ccache", "patchelf"


def run(*command: object, **options: Any) -> None:
    subprocess.run([str(word) for word in command], check=True, **options)


def conda_environment(name: str, *packages: str) -> Path:
    prefix = BUILD / name
    action = "install" if prefix.exists() else "create"
    run(
        "micromamba",
        action,
        "-qy",
        "-p",
        prefix,
        "--override-channels",
        "-c",
        "conda-forge",
        *packages,
    )
    return prefix / "bin"


def make_toolchain() -> Path:
    """Its GCC would otherwise write its own folder into every library's search path."""
    toolchain = conda_environment("toolchain", *TOOLCHAIN)
    (specs,) = toolchain.parent.glob("lib/gcc/*/*/specs")
    specs.write_text(specs.read_text().replace(f"%{{!static:-rpath {toolchain.parent}/lib}}", ""))
    return toolchain


def build(python: Path, toolchain: Path) -> Path:
    compiler = toolchain / "x86_64-conda-linux-gnu-g++"
    settings = {
        "PATH": f"{toolchain}{os.pathsep}{os.environ['PATH']}",
        "CXX": compiler,
        "CUDAHOSTCXX": compiler,
        "CUDACXX": toolchain / "nvcc",
        "CUDAARCHS": RELEASE["overrides"][0]["environment"]["CUDAARCHS"],
        # This compiler's C++ library is newer than the platform's.
        "LDFLAGS": "-static-libstdc++ -Wl,--exclude-libs,ALL",
        # Only the bindings differ between versions of Python.
        "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
        "CMAKE_CUDA_COMPILER_LAUNCHER": "ccache",
        "SKBUILD_BUILD_DIR": BUILD / "cmake",
    }
    environment = os.environ | {name: str(value) for name, value in settings.items()}
    with TemporaryDirectory() as raw, TemporaryDirectory() as repaired:
        run(python, "-m", "pip", "wheel", "-q", "--no-deps", "-w", raw, ROOT, env=environment)
        repair = "-m", "auditwheel", "repair", "--plat", PLATFORM, "--only-plat", "-w", repaired
        run(sys.executable, *repair, *Path(raw).iterdir(), env=environment)
        (wheel,) = Path(repaired).iterdir()
        return Path(shutil.move(wheel, DIST / wheel.name))


def check(python: Path, wheel: Path) -> None:
    """In a new environment, with nothing else on the PATH and so no compiler."""
    with ZipFile(wheel) as files:
        if named := [name for name in files.namelist() if bytes(BUILD) in files.read(name)]:
            sys.exit(f"{named} hold a path of this machine")
    with TemporaryDirectory() as folder:
        run(python, "-m", "venv", folder)
        options = {"cwd": folder, "env": os.environ | {"PATH": f"{folder}/bin"}}
        run("pip", "install", "-q", "--no-compile", "--only-binary", ":all:", wheel, **options)
        run(*shlex.split(RELEASE["test-command"].format(project=shlex.quote(str(ROOT)))), **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    released = [f"3.{build.removeprefix('cp3').split('-')[0]}" for build in RELEASE["build"]]
    parser.add_argument("pythons", nargs="*", default=released, help="default: %(default)s")
    versions = parser.parse_args().pythons
    toolchain = make_toolchain()
    DIST.mkdir(exist_ok=True)
    pythons = [
        conda_environment(f"python{version}", f"python={version}", "pip") / "python"
        for version in versions
    ]
    wheels = [build(python, toolchain) for python in pythons]
    check(pythons[0], wheels[0])
    print(*wheels, sep="\n")


if __name__ == "__main__":
    main()
