"""The private names of torch that the package uses still mean what it takes them to mean."""

import ast
from pathlib import Path

import pytest
import torch
from torch import nn

from univfast.common import modules

PACKAGE = Path(modules.__file__).parents[1]


def test_a_repeated_child_is_listed_under_each_name():
    relu, inner = nn.ReLU(), nn.Sequential(nn.Tanh())
    assert modules.all_children(nn.Sequential(relu, inner, relu)) == {
        "0": relu,
        "1": inner,
        "2": relu,
    }


def test_batch_norms_share_a_base():
    for kind in (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm):
        assert issubclass(kind, modules.BatchNorm)
    assert not issubclass(nn.InstanceNorm2d, modules.BatchNorm)


def test_both_ways_to_compile_are_noticed():
    layer = nn.Linear(2, 2)
    wrapper = torch.compile(layer, backend="eager")
    assert wrapper.get_submodule(modules.COMPILED_CHILD) is layer
    assert modules.is_compiled(wrapper)
    assert not modules.is_compiled(layer)
    layer.compile(backend="eager")
    assert modules.is_compiled(layer)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_quantized_layers_are_noticed():
    assert modules.is_quantized_linear(torch.ao.nn.quantized.Linear(2, 2))
    assert not modules.is_quantized_linear(nn.Linear(2, 2))


def test_hooks_are_counted():
    layer = nn.ReLU()
    with layer.register_forward_hook(print), layer.register_forward_pre_hook(print):
        assert modules.count_forward_hooks(layer) == 2
    assert modules.count_forward_hooks(layer) == 0


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(source, members):
    for node in ast.walk(ast.parse(source.read_bytes())):
        if isinstance(node, ast.Attribute):
            paths = [ast.unparse(node)]
            if node.attr in members:
                yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = [prefix + alias.name for alias in node.names]
        else:
            continue
        for path in paths:
            top, *rest = path.split(".")
            if top in ("torch", "torchvision", "nn", "F") and any(map(is_private, rest)):
                yield path


def test_no_other_file_uses_private_names_of_torch():
    members = set(filter(is_private, [*dir(nn.Module()), *dir(torch.Tensor)]))
    uses = {
        source.relative_to(PACKAGE).as_posix(): found
        for source in PACKAGE.rglob("*.py")
        if (found := set(private_uses(source, members)))
    }
    assert uses.keys() == {"common/modules.py"}, uses
