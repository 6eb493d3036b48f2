"""Imports point only downwards, go in no circle, and leave other packages' private names alone."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Top down, for each package that has layers. Those that share a line do not import each other.
LAYERS = {
    "univfast": """
        __main__
        cli loading
        experts universal fewshot
        evaluation
        training
        features
        data metrics
        estimators
        nn
        ops
        common _C
    """,
    "univfast.evaluation": """
        pipeline
        results
        report predictor embedding
        diagnose
        compare
        probe
        join
        extract fusion
        plan
        rows
        classifiers encoders cache
        episodes
    """,
    "univfast.features": """
        backbones proposals
        encodings descriptors
    """,
    "univfast.data.tasks": """
        loading
        formats copies
        labels
        examples
        groups splits
        task cells
    """,
    "univfast.data": """
        samples semantics
        tasks
        images
    """,
}


def module_name(source):
    return ".".join(source.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


SOURCES = {module_name(source): source for source in ROOT.glob("univfast/**/*.py")}


def imports():
    """(importing module, full name of what it imports), also from inside functions."""
    for module, source in SOURCES.items():
        for node in ast.walk(ast.parse(source.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{source} has a relative import"
                yield from ((module, f"{node.module}.{alias.name}") for alias in node.names)


def child(package, name):
    return (
        name.removeprefix(f"{package}.").split(".")[0] if name.startswith(f"{package}.") else None
    )


@pytest.mark.parametrize("package", LAYERS)
def test_imports_point_downwards(package):
    lines = LAYERS[package].strip().splitlines()
    depth = {name: depth for depth, line in enumerate(lines) for name in line.split()}
    assert {child(package, module) for module in SOURCES} - {None} <= depth.keys()
    pairs = {(child(package, module), child(package, name)) for module, name in imports()}
    crossings = [(a, b) for a, b in pairs if a != b and a in depth and b in depth]
    assert not [(a, b) for a, b in crossings if depth[a] >= depth[b]]


def test_no_modules_import_each_other_in_a_circle():
    needs = defaultdict(set)
    for module, name in imports():
        needs[module].add(name if name in SOURCES else name.rpartition(".")[0])
    order = list(graphlib.TopologicalSorter(needs).static_order())
    assert order.index("univfast.ops") < order.index("univfast.cli")


def test_private_names_stay_in_their_package():
    private = [
        (module, name)
        for module, name in imports()
        if child("univfast", name) not in (None, child("univfast", module))
        and any(part.startswith("_") for part in name.split(".")[2:])
    ]
    assert not private
