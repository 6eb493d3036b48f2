"""Rules that every op obeys."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from every_op import OPS, assert_same, example

from univfast import _C

every_op = pytest.mark.parametrize("name", OPS)


@every_op
def test_works_from_several_threads(device, name):
    calls = [example(name, device) for _ in range(4)]
    expected = [op(*arrays) for op, arrays in calls]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: call[0](*call[1]), 2 * calls))
    assert_same(results, 2 * expected)


@every_op
def test_leaves_its_input_alone(device, name):
    op, arrays = example(name, device)
    copies = [array.clone() for array in arrays]
    op(*arrays)
    assert_same(arrays, copies)


@every_op
def test_autocast_changes_nothing(device, name):
    op, arrays = example(name, device)
    with torch.autocast(device.type, torch.bfloat16):
        result = op(*arrays)
    assert_same(result, op(*arrays))


@every_op
def test_takes_read_only_big_endian_reversed_numpy_arrays(name):
    op, arrays = example(name, "cpu")
    awkward = [
        array.numpy()[::-1].astype(array.numpy().dtype.newbyteorder(">"))[::-1] for array in arrays
    ]
    read_only = [array.numpy().view() for array in arrays]
    for array in read_only:
        array.flags.writeable = False
    assert_same(op(*awkward), op(*read_only))
    assert_same(torch.utils._pytree.tree_map(torch.from_numpy, op(*read_only)), op(*arrays))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_works_in_a_forked_child():
    calls = [example(name, "cpu") for name in OPS]
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        torch.rand(1 << 20).sum()  # starts the pool that the child must not wait for
        expected = [op(*arrays) for op, arrays in calls]

        def repeat():
            torch.rand(1 << 20).sum()
            torch.testing.assert_close([op(*arrays) for op, arrays in calls], expected)

        child = multiprocessing.get_context("fork").Process(target=repeat, daemon=True)
        child.start()
        child.join(60)
    finally:
        torch.set_num_threads(threads)
    assert child.exitcode == 0


def run_python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )


def test_works_in_a_child_that_is_the_first_to_use_the_ops():
    code = """if True:
        import os, signal, torch, univfast
        torch.set_num_threads(2)
        scores = torch.rand(2000, 1000).softmax(1)
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(univfast.ops.topk(scores, 5)[0].shape[1])
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(code).stdout.strip() == "5"


def test_the_instruction_set_can_be_forced():
    code = "from univfast import ops; print(ops.runtime_info()['instruction_set'])"
    assert run_python(code, UNIVFAST_ISA="baseline").stdout.strip() == "baseline"
    assert "UNIVFAST_ISA is 'mmx'; this machine runs" in run_python(code, UNIVFAST_ISA="mmx").stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs ldd")
def test_the_extension_links_neither_torch_nor_cuda():
    libraries = subprocess.check_output(["ldd", _C.__file__], text=True)
    assert "libc.so" in libraries
    assert not any(name in libraries for name in ("libtorch", "libc10", "libcud", "libcublas"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_the_kernels_run_on_the_threads_of_torch():
    """Whichever compiler built them: a second pool would compete with the first."""
    code = """if True:
        import os, numpy, torch
        from univfast.ops import topk
        scores = torch.from_numpy(numpy.ones((2000, 1000), "float32"))
        torch.set_num_threads(3)
        before = set(os.listdir("/proc/self/task"))
        for work in (lambda: topk(scores, 5), scores.exp):
            work()
            print(len(set(os.listdir("/proc/self/task")) - before))
    """
    assert run_python(code).stdout.split() == ["2", "2"]
