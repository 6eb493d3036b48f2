"""Imports point only downwards, and leave other packages' private names alone."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1] / "univfast"
RECIPES = {"experts", "universal", "fewshot"}
LAYERS = [
    {"__main__"},
    {"cli", "loading"},
    RECIPES,
    {"evaluation"},
    {"training"},
    {"features"},
    {"data", "metrics"},
    {"estimators"},
    {"nn"},
    {"ops"},
    {"common", "_C"},
]
DEPTH = {package: depth for depth, layer in enumerate(LAYERS) for package in layer}


def imported_names(source):
    for node in ast.walk(ast.parse(source.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{source} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def crossings():
    """(importing package, imported package, the rest of the name), between packages."""
    for source in ROOT.rglob("*.py"):
        package = source.relative_to(ROOT).parts[0].removesuffix(".py")
        for name in imported_names(source):
            top, *path = name.split(".")
            if top == "univfast" and path and path[0] != package:
                yield package, path[0], path[1:]


def test_imports_point_downwards():
    wrong = {
        (importer, imported)
        for importer, imported, _ in crossings()
        if DEPTH[imported] < DEPTH[importer] or {importer, imported} <= RECIPES
    }
    assert not wrong


def test_private_names_stay_in_their_package():
    # The ways to the kernels in ops serve every package, but are not for users.
    private = [
        (importer, imported, rest)
        for importer, imported, rest in crossings()
        if imported != "ops" and any(part.startswith("_") for part in rest)
    ]
    assert not private
