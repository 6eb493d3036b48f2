"""Which instructions the peers use, and holding everything to those of a CPU with AVX2 alone."""

import os
import sys

import numpy as np
import torch
from threadpoolctl import threadpool_info

_AVX2 = {
    "UNIVFAST_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "FAISS_OPT_LEVEL": "avx2",  # for builds with a library for each instruction set
    "FAISS_SIMD_LEVEL": "AVX2",  # for those with one library
}


def hold_to_avx2() -> None:
    """Starts the program again, because the libraries read these settings only as they load."""
    if not _AVX2.items() <= os.environ.items():
        wider = {"NPY_DISABLE_CPU_FEATURES": " ".join(filter(_is_avx512, _numpy_features()))}
        os.execve(sys.executable, sys.orig_argv, os.environ | _AVX2 | wider)
    if _is_avx512(of_peers()):
        raise SystemExit(f"a peer still uses AVX-512: {of_peers()}")


def of_peers() -> str:
    """By their own reports. MKL and oneDNN make none."""
    features = _numpy_features()
    names = [f"ATen {torch.backends.cpu.get_cpu_capability()}"]
    names += [f"NumPy {features[-1] if features else 'baseline'}"]
    names += [
        f"OpenBLAS {library['architecture']}"
        for library in threadpool_info()
        if library["internal_api"] == "openblas" and "numpy" in library["filepath"]
    ]
    return ", ".join(names)


def _numpy_features() -> list[str]:
    return np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])


def _is_avx512(names: str) -> bool:
    return any(name in names for name in ("AVX512", "X86_V4", "SkylakeX"))
