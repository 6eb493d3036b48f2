"""The API reference has an entry for every public name, and each docstring is fit to be shown."""

import importlib
import inspect
import pkgutil
import re
import tomllib
from collections import Counter
from functools import cached_property
from pathlib import Path

import pytest

import univfast

ROOT = Path(__file__).parents[1]
SITE = tomllib.loads((ROOT / "zensical.toml").read_text("utf-8"))["project"]
OPTIONS = SITE["plugins"]["mkdocstrings"]["handlers"]["python"]["options"]
ENTRIES = [
    name
    for page in sorted(ROOT.glob("docs/reference/*.md"))
    for name in re.findall(r"^::: (\S+)", page.read_text("utf-8"), re.MULTILINE)
]
PACKAGES = [name for name in univfast.__all__ if (ROOT / "univfast" / name).is_dir()]


@pytest.fixture(scope="module")
def source():
    """The package as the site's generator reads it."""
    griffe = pytest.importorskip("griffe", reason="needs the docs extra")
    return griffe.load("univfast", search_paths=[ROOT], allow_inspection=False)


def is_shown(name):
    return not any(re.search(rule.removeprefix("!"), name) for rule in OPTIONS["filters"])


def methods(entry):
    """The names of the methods and properties that a class has from univfast's source."""
    kinds = classmethod, staticmethod, property, cached_property
    for owner in getattr(pkgutil.resolve_name(entry), "__mro__", ()):
        if owner.__module__.startswith("univfast"):
            for name, member in vars(owner).items():
                if is_shown(name) and (inspect.isfunction(member) or isinstance(member, kinds)):
                    yield name


@pytest.mark.parametrize("package", ["univfast", *(f"univfast.{name}" for name in PACKAGES)])
def test_every_public_name_has_one_entry(package):
    module = importlib.import_module(package)
    entries = Counter(id(pkgutil.resolve_name(entry)) for entry in ENTRIES)
    public = {name: getattr(module, name) for name in module.__all__ if name not in PACKAGES}
    assert public
    assert not [name for name, value in public.items() if entries[id(value)] != 1]


def test_every_entry_and_method_has_a_docstring_that_parses(source, caplog):
    missing = []
    for entry in ENTRIES:
        found = source[entry.removeprefix("univfast.")]
        shown = {entry: found} | {f"{entry}.{name}": found[name] for name in methods(entry)}
        for name, member in shown.items():
            if member.docstring:
                member.docstring.parse("google", **OPTIONS["docstring_options"])
            else:
                missing.append(name)
    assert not missing
    assert not caplog.messages  # Such as an argument that the signature lacks.


def test_every_page_is_in_the_navigation():
    listed = re.findall(r"[\w/-]+\.md", str(SITE["nav"]))
    pages = (page.relative_to(ROOT / "docs") for page in ROOT.glob("docs/**/*.md"))
    assert sorted(listed) == sorted(map(str, pages))
