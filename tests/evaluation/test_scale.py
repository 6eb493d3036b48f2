"""The same evaluation on two processes, and after a kill."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def results(folder):
    return json.loads((folder / "results.json").read_bytes())


def run_two_processes(arguments_of_rank, program=("-m", "univfast", "evaluate")):
    """Start them as torchrun would on two machines, and return each one's status and output."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    processes = [
        subprocess.Popen(
            [sys.executable, *program, *arguments_of_rank(rank)],
            env=os.environ | place | {"WORLD_SIZE": "2", "RANK": str(rank), "LOCAL_RANK": "0"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        return [(p.communicate(timeout=300)[0], p.returncode) for p in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
def test_two_processes_share_the_work_and_give_the_scores_of_one(
    univfast, hard_task, checkpoint_model, tmp_path, device
):
    common = [hard_task, f"--model={checkpoint_model}", f"--device={device}"]
    common += ["--encoder=avg", "--encoder=super"]
    univfast("evaluate", *common, "--cache", tmp_path / "cache", "--out", tmp_path / "alone")
    (told, status), follower = run_two_processes(
        lambda rank: [*common, f"--cache={tmp_path}/cache{rank}", f"--out={tmp_path}/out{rank}"]
    )
    assert (status, follower) == (0, ("", 0)), told
    for key in ("scores", "intervals", "probes"):
        assert results(tmp_path / "out0")[key] == results(tmp_path / "alone")[key]
    assert not (tmp_path / "out1").exists()
    assert len(list((tmp_path / "cache1").iterdir())) == 1  # The model's card.
    shares = (tmp_path / "cache0").glob("*-*")
    assert {len(load_file(share)["values"]) for share in shares} == {12, 24}


COUNTING_DECODES = """
import sys, univfast
from univfast.data.images import reduced
from univfast.evaluation.plan import scan

def counted(image, *arguments, decode=scan.decode):
    decoded.append(image)
    return decode(image, *arguments)

decoded, scan.decode, reduced.decode = [], counted, counted
univfast.evaluate(sys.argv[1], "color", device="cpu", distributed=True, progress=False)
print(len(decoded))
"""


def test_two_processes_fuse_as_one_does(univfast, hard_task, checkpoint_model, tmp_path):
    common = [hard_task, f"--model={checkpoint_model}+color", "--encoder=fused", "--device=cpu"]
    univfast("evaluate", *common, "--no-cache", "--out", tmp_path / "alone")
    outputs = run_two_processes(lambda _: [*common, "--no-cache", f"--out={tmp_path}/shared"])
    assert [status for _, status in outputs] == [0, 0], outputs
    alone, shared = (results(tmp_path / name) for name in ("alone", "shared"))
    assert (shared["scores"], shared["diagnoses"]) == (alone["scores"], alone["diagnoses"])


def test_two_processes_decode_each_large_image_once(tmp_path):
    generator = np.random.default_rng(0)
    for number in range(20):
        (folder := tmp_path / str(number % 2)).mkdir(exist_ok=True)
        pixels = generator.integers(50, size=(8, 8, 3), dtype=np.uint8) + 200 * (number % 2)
        Image.fromarray(pixels).resize((640, 640)).save(folder / f"{number}.jpg")
    program = "-Wignore", "-c", COUNTING_DECODES
    assert run_two_processes(lambda _: [tmp_path], program) == [("10\n", 0)] * 2


KILLED_WHILE_WRITING = """
import os, pathlib, sys
from univfast.cli import main

replace, allowed = pathlib.Path.replace, iter(range(int(sys.argv[1])))

def replace_or_die(source, target):
    if next(allowed, None) is None:
        os.truncate(source, source.stat().st_size // 2)
        os.kill(os.getpid(), 9)
    replace(source, target)

pathlib.Path.replace = replace_or_die
main(sys.argv[2:])
"""


def test_a_killed_run_loses_nothing(univfast, hard_task, tmp_path):
    command = ["evaluate", hard_task, "--model=color", "--device=cpu", f"--out={tmp_path}/out"]
    univfast(*command, f"--cache={tmp_path}/whole")
    before = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.*")}
    expected, entries = results(tmp_path / "out"), len(list((tmp_path / "whole").iterdir()))

    command.append(f"--cache={tmp_path}/cache")
    for files in entries // 2, entries - entries // 2:  # amid the cache, then amid the results
        killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, str(files), *command])
        assert killed.returncode == -9
        assert {path: path.read_bytes() for path in before} == before
    assert univfast(*command)[0] == 0
    assert results(tmp_path / "out")["scores"] == expected["scores"]


AGAIN_AND_AGAIN = """
import sys, univfast
for _ in range(4):
    print(univfast.evaluate(sys.argv[1], distributed=True, progress=False).scores.iat[0, 0])
"""


def test_processes_can_evaluate_again_and_again(tmp_path):
    np.save(tmp_path / "labels.npy", np.arange(40) % 2)
    np.save(tmp_path / "x.npy", np.random.default_rng(0).random((40, 3)))
    first, second = run_two_processes(lambda _: [tmp_path], ("-c", AGAIN_AND_AGAIN))
    assert first == second
    assert (first[1], len(first[0].split())) == (0, 4)


def test_processes_that_see_different_data_stop(tmp_path):
    for rank in range(2):
        (tmp_path / f"{rank}/task").mkdir(parents=True)
        np.save(tmp_path / f"{rank}/task/labels.npy", np.arange(20) % 2)
        np.save(tmp_path / f"{rank}/task/x.npy", np.random.default_rng(rank).random((20, 3)))
    outcomes = run_two_processes(lambda r: [f"{tmp_path}/{r}/task", f"--out={tmp_path}/out"])
    assert all("have different tasks" in told and status == 1 for told, status in outcomes)
