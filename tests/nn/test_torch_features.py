"""Every layer works with what surrounds it in a torch program."""

import copy
import io
import pickle

import pytest
import torch
from every_layer import LAYERS, both_passes, make_inputs, make_layer
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from univfast import nn

every_layer = pytest.mark.parametrize("name", LAYERS)


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def assert_near(actual, expected, share=1e-3):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, rtol=0, atol=share * theirs.abs().max().item())


@every_layer
def test_gradcheck(device, name):
    layer = make_layer(name, device).double()
    lead, *others = make_inputs(name, device, 2)
    names = [name for name, _ in layer.named_parameters()]

    def call(lead, *parameters):
        values = dict(zip(names, parameters, strict=True))
        return torch.func.functional_call(layer, values, (lead, *others))

    leaves = (lead.double().requires_grad_(), *layer.parameters())
    # In float64, CUDA takes the twins, whose gradients are summed in no fixed order.
    noise = 1e-12 if lead.is_cuda else 0
    assert torch.autograd.gradcheck(call, leaves, fast_mode=lead.is_cuda, nondet_tol=noise)


@pytest.fixture
def compiler():
    torch.compiler.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@every_layer
def test_compiles_whole_for_changing_batch_sizes(device, compiler, name):
    layer = make_layer(name, device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for batch in (3, 4, 9):
        inputs = make_inputs(name, device, batch)
        # The second size makes the batch symbolic, and that graph must serve from then on.
        with torch.compiler.set_stance("fail_on_recompile" if batch == 9 else "default"):
            assert_near(both_passes(compiled, inputs), both_passes(layer, inputs))


@every_layer
def test_compiles_for_inference_with_all_sizes_symbolic(device, compiler, name):
    layer = make_layer(name, device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.no_grad():
        for batch in (4, 9):
            inputs = make_inputs(name, device, batch)
            assert_close(compiled(*inputs), layer(*inputs))


class Together(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        names = ("FisherVector", "SpatialPyramidPool", "TopK")
        self.fisher, self.pyramid, self.best = (make_layer(name, device) for name in names)

    def forward(self, maps):
        return self.best(self.pyramid(2 * maps)).sum(1, keepdim=True) * self.fisher(maps + 0.1)


def test_inductor(device, compiler):
    network = Together(device)
    compiled = torch.compile(network, fullgraph=True)
    [maps] = make_inputs("FisherVector", device, 4)
    inputs = [maps.contiguous(memory_format=torch.channels_last)]
    assert_near(both_passes(compiled, inputs), both_passes(network, inputs))


@every_layer
def test_exports_saves_and_still_trains(device, name):
    layer, inputs = make_layer(name, device), make_inputs(name, device)
    shapes = [{0: torch.export.Dim.DYNAMIC} for _ in inputs]
    file = io.BytesIO()
    torch.export.save(torch.export.export(layer, tuple(inputs), dynamic_shapes=shapes), file)
    file.seek(0)
    program = torch.export.load(file)
    assert ("univfast" in str(program.graph)) != isinstance(layer, nn.CovariancePool)
    inputs = make_inputs(name, device, 7)
    assert_near(both_passes(program.module(), inputs), both_passes(layer, inputs))


@every_layer
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_keeps_the_type_that_it_was_given(device, name, dtype):
    layer, (lead, *others) = make_layer(name, device), make_inputs(name, device)
    lead = lead.to(dtype)
    with torch.autocast(device.type, dtype):
        results = both_passes(layer, [lead, *others])
    assert [result.dtype for result in results[:2]] == [dtype, dtype]
    expected = both_passes(layer, [lead.float(), *others])
    assert_near([result.float() for result in results], expected, 8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_never_rounds_boxes(device, dtype):
    convolution = torch.nn.Conv2d(1, 1, 1, bias=False, device=device)
    torch.nn.init.ones_(convolution.weight)
    images = torch.zeros(258, 1, 1, 2051, device=device)
    images[257, 0, 0, 2049] = 1
    box = torch.tensor([[257.0, 2049, 0, 2049, 0]], device=device)
    pool = make_layer("RegionPool-avg", device)
    with torch.autocast(device.type, dtype):
        pooled = pool(convolution(images), box)
    assert (pooled.dtype, pooled.unique().tolist()) == (dtype, [1])
    pooled.sum().backward()
    assert convolution.weight.grad.item() == 4


@every_layer
def test_converted_to_bfloat16(device, name):
    layer, (lead, *others) = make_layer(name, device).bfloat16(), make_inputs(name, device)
    results = both_passes(layer, [lead.bfloat16(), *others])
    assert all(r.dtype == torch.bfloat16 and r.isfinite().all() and r.any() for r in results)


@pytest.mark.parametrize("name", [name for name in LAYERS if "Pool" in name or "Fisher" in name])
def test_channels_last(device, name):
    layer, (maps, *others) = make_layer(name, device), make_inputs(name, device)
    results = both_passes(layer, [maps.contiguous(memory_format=torch.channels_last), *others])
    assert_near(results, both_passes(layer, [maps, *others]), 1e-6)
    assert results[0].ndim == 2 or results[0].is_contiguous(memory_format=torch.channels_last)


@every_layer
def test_deterministic_mode(device, name):
    layer, inputs = make_layer(name, device), make_inputs(name, device, 50)
    expected = both_passes(layer, inputs)
    torch.use_deterministic_algorithms(True)  # which also fills fresh tensors with NaN
    try:
        first, second = both_passes(layer, inputs), both_passes(layer, inputs)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same(first, second)
    assert_near(first, expected, 1e-5)


@every_layer
def test_copies_and_state_dicts(device, name):
    layer, inputs = make_layer(name, device), make_inputs(name, device)
    expected = layer(*inputs)
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    loaded = make_layer(name, device)
    loaded.load_state_dict(torch.load(file))
    others = [loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    for tensor in layer.state_dict().values():
        tensor.zero_()
    assert_same([other(*inputs) for other in others], 3 * [expected])


@every_layer
def test_trains_after_inference_mode(device, name):
    layer, inputs = make_layer(name, device), make_inputs(name, device, 11)
    with torch.inference_mode():
        expected = layer(*inputs)
    assert_close(both_passes(layer, inputs)[0], expected)


@every_layer
def test_torch_func_differentiates_backwards(device, name):
    layer, (lead, *others) = make_layer(name, device), make_inputs(name, device)

    def loss(lead):
        return layer(lead, *others).sin().sum()

    actual = torch.func.grad(loss)(lead)
    assert_near([actual], torch.autograd.grad(loss(lead.requires_grad_()), lead), 1e-5)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_gradients_per_sample(device):
    layer, [maps] = make_layer("FisherVector", device), make_inputs("FisherVector", device)
    each = torch.vmap(torch.func.grad(lambda one: layer(one[None]).sum()))(maps)
    assert_near([each], torch.autograd.grad(layer(maps.requires_grad_()).sum(), maps))


def test_forward_mode_is_refused(device):
    layer, [scores] = make_layer("TopK", device), make_inputs("TopK", device)
    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(layer, (scores,), (scores,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        layer(forward_ad.make_dual(scores, scores))


@every_layer
def test_activation_checkpointing(device, name):
    layer, inputs = make_layer(name, device), make_inputs(name, device)
    expected = both_passes(layer, inputs)
    forward = layer.forward
    layer.forward = lambda *x: torch.utils.checkpoint.checkpoint(forward, *x, use_reentrant=False)
    assert_near(both_passes(layer, inputs), expected, 1e-6)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("transform", [torch.func.grad, torch.vmap])
def test_a_transform_may_call_a_layer_on_tensors_from_outside(device, transform):
    layer, [maps] = make_layer("FisherVector", device), make_inputs("FisherVector", device)
    expected = layer(maps).sum()
    ones = torch.ones(2, device=device)
    actual = transform(lambda factor: (factor * layer(maps).sum()).sum())(ones)
    assert_close(actual, expected.expand(2))
    assert_near(*(torch.autograd.grad(y, [*layer.parameters()]) for y in (actual[0], expected)))


def test_tracing_leaves_nothing_behind_for_later_calls(device):
    layer, maps = nn.SpatialPyramidPool((3,), "avg"), torch.rand(2, 3, 5, 13, device=device)
    make_fx(layer, tracing_mode="fake")(maps)
    torch.func.grad(lambda maps: layer(maps).sum())(maps)
    assert_close(layer(maps), torch.nn.functional.adaptive_avg_pool2d(maps, 3).flatten(1))
