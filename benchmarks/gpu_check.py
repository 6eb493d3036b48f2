"""Test and time everything on a GPU, offline, with the most valuable parts first.

A failure stops only its own step. Figures go into benchmarks/results as each step ends, under the
card's name, so a run that is cut short keeps what it has.
"""

import argparse
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

from benchmarks.tables import RESULTS, Row, read_table, write_table
from univfast.ops.backends import card_has_kernels

ROOT = Path(__file__).parents[1]
LOG = ROOT / "build" / "gpu-check.log"
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}


class Step(NamedTuple):
    name: str
    command: str  # Without a table's path. {python} stands for this interpreter.
    table: str | None = None  # What follows the card's name in its file's.


def _tests(name: str, paths: str, marks: str = "not large", workers: int = 8) -> Step:
    options = f"-q -rfE --tb=short --continue-on-collection-errors -n {workers} -m '{marks}'"
    return Step(name, f"env OMP_NUM_THREADS=2 {{python}} -m pytest {options} -k cuda {paths}")


def _sanitizer(tool: str) -> Step:
    tests = "leaves_its_input or near_duplicates or small_and_large or a_middle_axis or own_level"
    return Step(
        tool,
        "env PYTORCH_NO_CUDA_MEMORY_CACHING=1 "
        f"compute-sanitizer --tool {tool} --kernel-name kns=univfast --error-exitcode 1 "
        # Racecheck crashes on cuBLAS's float16 product.
        f"{{python}} -m pytest tests/ops -q --no-cublas -k 'cuda and ({tests})'",
    )


def _speeds(ops: str, options: str = "") -> list[Step]:
    command = "{python} -m benchmarks.run --device cuda --seconds 0.05"
    return [Step(op, f"{command} {op} {options}", "") for op in ops.split()]


PARTS = {
    "tests": [
        _tests("ops and layers", "tests/ops tests/nn"),
        _tests("evaluation and training", "tests/evaluation tests/training tests/estimators"),
    ],
    "command": [Step("evaluate", "{python} -m benchmarks.evaluate --only offline", "-evaluate")],
    "drop-ins": [
        *_speeds("roi_align pyramid_align pyramid_align_both_passes topk_keywords"),
        *_speeds("cosine_knn", "--random-weights"),
    ],
    "sanitizers": [_sanitizer("memcheck"), _sanitizer("racecheck")],
    "headline": [
        *_speeds("topk content_sparsity fisher_vector region_pool region_scores rectify"),
        *_speeds("layers", "--skip torch.compile"),
    ],
    "large": [_tests("past 2^31 elements", "tests/ops", "large", workers=0)],
}


def short_name(card: str) -> str:
    """Such as h100, for an NVIDIA H100 80GB HBM3."""
    words = re.findall("[a-z0-9]+", card.lower())
    return next((word for word in words if not word.isalpha()), words[-1])


def update(table: Path, rows: list[Row]) -> None:
    """`rows` replace those that start with the same cell, in their place."""
    groups: dict[str, list[Row]] = {}
    for source in read_table(table) if table.exists() else [], rows:
        own: dict[str, list[Row]] = {}
        for row in source:
            own.setdefault(next(iter(row.values())), []).append(row)
        groups |= own
    write_table(table, [row for group in groups.values() for row in group])


def outcome(command: list[str], seconds: float) -> str:
    """Its output goes to the log."""
    with LOG.open("a") as log:
        print(f"\n$ {shlex.join(command)}", file=log, flush=True)
        environment = os.environ | _ENVIRONMENT
        with subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=log, stderr=log, process_group=0
        ) as process:
            try:
                return f"failed with {status}" if (status := process.wait(seconds)) else "passed"
            except subprocess.TimeoutExpired:
                return "timed out"
            finally:
                if process.poll() is None:  # Its workers would keep the card busy.
                    os.killpg(process.pid, signal.SIGKILL)


def run_steps(steps: Iterable[Step], card: str, seconds: float, copy: Path | None) -> Iterator[Row]:
    for step in steps:
        started, written = time.perf_counter(), [RESULTS / f"{card}-checks.csv"]
        command = [word.format(python=sys.executable) for word in shlex.split(step.command)]
        with TemporaryDirectory() as scratch:
            saved = Path(scratch) / "table.csv"
            said = outcome(command + [f"--save={saved}"] * (step.table is not None), seconds)
            if saved.exists():
                written.append(RESULTS / f"{card}{step.table}.csv")
                update(written[-1], read_table(saved))
        elapsed = time.perf_counter() - started
        row = {"Step": step.name, "Outcome": said, "Seconds": f"{elapsed:.0f}"}
        update(written[0], [row])
        for file in [LOG, *written] if copy else []:
            shutil.copy(file, str(copy))
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"from {', '.join(PARTS)}")
    parser.add_argument("--seconds", type=float, default=300, help="the limit for each step")
    parser.add_argument("--copy-to", type=Path, metavar="DIR", help="for the log and the tables")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()!r}")
    if not torch.cuda.is_available() or not card_has_kernels(0):
        sys.exit("This needs a GPU, and a build with kernels for it.")

    for folder in filter(None, [LOG.parent, arguments.copy_to]):
        folder.mkdir(parents=True, exist_ok=True)
    LOG.write_text("")
    steps = [step for part in arguments.parts or PARTS for step in PARTS[part]]
    card, failed = short_name(torch.cuda.get_device_name()), False
    for row in run_steps(steps, card, arguments.seconds, arguments.copy_to):
        print("{Step}: {Outcome} after {Seconds} s".format(**row), flush=True)
        failed |= row["Outcome"] != "passed"
    sys.exit(f"Some steps failed: see {LOG}." if failed else 0)


if __name__ == "__main__":
    main()
