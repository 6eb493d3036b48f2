"""Runs the tests of the CPU kernels on another CPU: `python -m tests.qemu.run --cpu cortex-a53`.

Only the kernels run under qemu-user. The tests, the twins and torch stay native, and this file is
the plugin that sends the calls across. Any other arguments go to pytest.
"""

import sys

import pytest

from tests.qemu.remote import RemoteKernels
from tests.sanitizers import ROOT, build_module
from univfast import _C

# qemu's name for each: its architecture, and the instruction sets that must be found there.
CPUS = {
    "cortex-a53": ("aarch64", ["baseline"]),
    "neoverse-n1": ("aarch64", ["baseline", "dotprod"]),
    "Nehalem": ("x86_64", ["baseline"]),
    "Haswell": ("x86_64", ["baseline", "avx2"]),
}
# Tests count if they take the backend as a parameter. Those of these files all count.
WHOLE_FILES = {"test_fuzz.py", "test_hog_and_color.py", "test_episodes.py"}
TESTS = [
    "tests/ops",
    "tests/features/descriptors",
    "tests/estimators/test_linear_svm.py",
    "tests/evaluation/test_episodes.py",
]


class OtherCpu:
    def pytest_addoption(self, parser):
        parser.addoption("--cpu", choices=CPUS, default="neoverse-n1")
        parser.addoption("--clang", help="a Clang to build with, in place of GCC")

    def pytest_load_initial_conftests(self, early_config):
        self.cpu = early_config.known_args_namespace.cpu
        architecture, expected = CPUS[self.cpu]
        folder, triple = ROOT / "build" / f"qemu-{architecture}", f"{architecture}-linux-gnu"
        options = {"CMAKE_BUILD_TYPE": "Release", "CMAKE_CXX_COMPILER": f"{triple}-g++"}
        if clang := early_config.known_args_namespace.clang:
            folder = folder.with_name(f"{folder.name}-{clang}")
            options |= {"CMAKE_CXX_COMPILER": clang, "CMAKE_CXX_COMPILER_TARGET": triple}
        build_module(ROOT / "tests/qemu", folder, **options)
        kernels = RemoteKernels(
            [f"qemu-{architecture}", "-cpu", self.cpu, "-L", f"/usr/{triple}", folder / "server"]
        )
        assert kernels.instruction_sets == expected, f"found {kernels.instruction_sets}"
        # The native baseline stays, to stand in for the twins that some kernels lack.
        _C.instruction_sets = {"baseline": _C.baseline, self.cpu: kernels}

    def pytest_collection_modifyitems(self, items):
        def counts(item):
            parameters = item.callspec.id if hasattr(item, "callspec") else ""
            return self.cpu in parameters or item.path.name in WHOLE_FILES

        items[:] = filter(counts, items)

    def pytest_sessionfinish(self, session, exitstatus):
        if exitstatus or session.config.option.keyword or session.config.option.file_or_dir:
            return
        kernels = {name for name in vars(_C.baseline) if not name.startswith("_")}
        if missed := kernels - _C.instruction_sets[self.cpu].called:
            pytest.exit(
                f"no test reached {', '.join(sorted(missed))}", pytest.ExitCode.TESTS_FAILED
            )


if __name__ == "__main__":
    sys.exit(pytest.main(["-q", "-o", f"testpaths={' '.join(TESTS)}", *sys.argv[1:]], [OtherCpu()]))
