"""Streams, graphs, CuPy and devices: what only a real GPU can show."""

import os
import subprocess
import sys

import pytest
import torch
from every_op import OPS, assert_same, example
from torch.utils._pytree import tree_leaves

from univfast import _C, ops

pytestmark = pytest.mark.skipif(
    not (_C.cuda and torch.cuda.device_count()), reason="needs a GPU and the CUDA kernels"
)
every_op = pytest.mark.parametrize("name", OPS)
SLOW_CYCLES = 20_000_000


def captured(op, arrays):
    """The graph of one call, and the results that each replay rewrites."""
    op(*arrays)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = op(*arrays)
    return graph, results


@every_op
def test_runs_on_the_callers_stream(name):
    op, arrays = example(name, "cuda")
    expected, late = op(*arrays), torch.zeros_like(arrays[0])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW_CYCLES)
        assert_same(op(late.copy_(arrays[0]), *arrays[1:]), expected)


@every_op
@pytest.mark.parametrize("stream", ["null", "ptds", "side"])
def test_cupy_goes_in_and_comes_out(name, stream):
    cupy = pytest.importorskip("cupy")
    op, arrays = example(name, "cuda")
    expected = tree_leaves(op(*arrays))
    lead, *others = map(cupy.from_dlpack, arrays)
    late = cupy.zeros_like(lead)
    stall = cupy.RawKernel(
        f'extern "C" __global__ void stall() {{'
        f"  for (long long start = clock64(); clock64() - start < {SLOW_CYCLES};); }}",
        "stall",
    )
    torch.cuda.synchronize()
    streams = cupy.cuda.Stream
    with streams(non_blocking=True) if stream == "side" else getattr(streams, stream):
        stall((1,), (1,), ())
        late[...] = lead
        results = tree_leaves(op(late, *others))
        assert all(isinstance(result, cupy.ndarray) for result in results)
        assert_same([r.get() for r in results], [e.cpu().numpy() for e in expected])


def test_cupy_may_give_each_thread_a_default_stream():
    pytest.importorskip("cupy")
    code = """if True:
        from concurrent.futures import ThreadPoolExecutor
        import cupy
        from univfast import ops

        def agrees(seed):
            assert cupy.cuda.get_current_stream().ptr == cupy.cuda.Stream.ptds.ptr
            scores = cupy.random.default_rng(seed).random((300, 20_000), cupy.float32)
            return bool((ops.topk(scores, 5)[0] == -cupy.sort(-scores)[:, :5]).all())

        print(all(ThreadPoolExecutor(4).map(agrees, range(40))))
    """
    environment = os.environ | {"CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"True\n"


def test_cupy_input_is_not_copied_and_may_be_reversed():
    cupy = pytest.importorskip("cupy")
    scores = cupy.random.rand(1000, 10_000, dtype=cupy.float32)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated(), cupy.get_default_memory_pool().used_bytes()
    _, indices = ops.topk(scores, 1)
    assert torch.cuda.max_memory_allocated() - before[0] < scores.nbytes / 100
    assert cupy.get_default_memory_pool().used_bytes() == before[1]
    assert (ops.topk(scores[::-1], 1)[1] == indices[::-1]).all()


def test_cupy_gets_its_own_sparse_matrices():
    cupy = pytest.importorskip("cupy")
    scores = cupy.from_dlpack(example("topk", "cuda")[1][0])
    matrix = ops.content_sparsity(scores, sparse=True)
    assert type(matrix).__module__.startswith("cupyx")
    assert (matrix.toarray() == ops.content_sparsity(scores)).all()


@every_op
def test_a_graph_replays_on_new_input(name):
    op, arrays = example(name, "cuda")
    graph, results = captured(op, arrays)
    for array, new in zip(arrays, example(name, "cuda")[1], strict=True):
        array.copy_(new)
    graph.replay()
    torch.testing.assert_close(results, op(*arrays))


@pytest.mark.parametrize("name", ["topk", "content_sparsity", "fisher_vector", "knn"])
def test_does_not_wait_for_the_device(name):
    op, arrays = example(name, "cuda")
    op(*arrays[:4])
    torch.cuda._sleep(20 * SLOW_CYCLES)
    op(*arrays[:4])
    assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize("name", [name for name in OPS if len(OPS[name][1]()) > 1])
def test_mixed_devices_raise(name):
    op, (lead, other, *rest) = example(name, "cuda")
    with pytest.raises(ValueError, match="is on cpu, expected cuda:0"):
        op(lead, other.cpu(), *rest)


@every_op
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_inputs_device(name):
    op, arrays = example(name, "cuda:0")
    results = tree_leaves(op(*(array.to("cuda:1") for array in arrays)))
    assert torch.cuda.current_device() == 0
    assert {result.device.index for result in results} == {1}
    assert_same([result.to("cuda:0") for result in results], tree_leaves(op(*arrays)))


def test_the_card_runs_the_kernels():
    assert _C.cuda.obstacle(0) == ""


def test_neighbours_ignore_a_wish_for_float16_sums(monkeypatch):
    op, arrays = example("knn", "cuda")
    expected = op(*arrays)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    assert_same(op(*arrays), expected)


@every_op
def test_a_card_without_kernels_takes_the_twin(name, monkeypatch):
    op, arrays = example(name, "cuda")
    expected = op(*arrays)
    monkeypatch.setattr(_C, "cuda", None)
    monkeypatch.setattr(ops.backends, "_probe_card", ops.backends._probe_card.__wrapped__)
    with pytest.warns(UserWarning, match="nvcc"):
        torch.testing.assert_close(op(*arrays), expected, rtol=1e-3, atol=1e-3)


def test_a_child_can_use_cuda_after_a_cpu_call():
    code = """if True:
        import os, torch
        from univfast import ops
        ops.topk(torch.rand(4, 9), 2), ops.runtime_info()
        if os.fork() == 0:
            os._exit(int(ops.topk(torch.arange(9.0).cuda(), 1)[1]))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "8"


def test_neighbours_take_bounded_memory():
    queries, bank = torch.randn(10_001, 32, device="cuda"), torch.randn(50_001, 32, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    distances, _ = ops.knn(queries, bank, 10)
    assert torch.cuda.max_memory_allocated() - before < 4 * len(queries) * len(bank) / 4
    exact = torch.cdist(queries.double(), bank.double()).topk(10, largest=False).values.square()
    torch.testing.assert_close(distances, exact.float())
