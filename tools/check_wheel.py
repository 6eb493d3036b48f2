"""Checks an installed Linux wheel: its kernels, its use of torch's OpenMP, and the demo."""

import platform
import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import univfast as uf

assert "site-packages" in uf.__file__, f"{uf.__file__} is not from a wheel"
assert uf.ops.runtime_info()["cuda_kernels"] == (platform.machine() == "x86_64")

torch.set_num_threads(2)
scores = torch.rand(512, 10_000)
assert torch.equal(uf.ops.topk(scores, 20).values, scores.topk(20).values)
runtimes = set(re.findall(r"/\S+/lib[gi]?omp[^/\s]*", Path("/proc/self/maps").read_text()))
assert len(runtimes) == 1, f"expected torch's OpenMP alone, found {runtimes}"
assert "torch" in runtimes.pop()

with TemporaryDirectory() as folder:
    subprocess.run(["univfast", "demo", "--out", folder], check=True)
    assert Path(folder, "report.html").stat().st_size
