"""Class hierarchies: what is a kind of what, and at which level people name it."""

import graphlib
import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Self

from univfast.data.semantics.hierarchy_tables import read_hierarchy

LEVELS = ("subordinate", "basic", "superordinate")


class Hierarchy:
    """An is-a graph without cycles, in which a node may have several parents.

    `parents` maps a name to its parent, to several, or to None. `levels` marks nodes as "basic"
    (dog) or "superordinate" (animal); without marks, roots are superordinate and their children
    basic. `classes` maps the labels of the data to their nodes, and is by default the leaves.
    Methods take a label or a node, and return nodes.
    """

    def __init__(
        self,
        parents: Mapping[str, str | Iterable[str] | None],
        levels: Mapping[str, str] | None = None,
        classes: Mapping[str, str] | None = None,
    ) -> None:
        self._parents = _as_graph(parents)
        self._depths = _depths(self._parents)
        if classes is None:
            inner = {parent for above in self._parents.values() for parent in above}
            classes = {node: node for node in self._parents if node not in inner}
        self.classes = dict(classes)
        for node in (*self.classes.values(), *(levels or ())):
            if node not in self._parents:
                raise ValueError(f"{node!r} is not in the hierarchy")
        self._marks = {self.node(name): level for name, level in (levels or {}).items()}
        for node, level in self._marks.items():
            if level not in LEVELS:
                raise ValueError(f"the level of {node!r} must be one of {LEVELS}, got {level!r}")
        if levels is None:
            by_depth = {0: "superordinate", 1: "basic"}
            self._marks = {n: by_depth[d] for n, d in self._depths.items() if d in by_depth}

    @classmethod
    def from_wordnet(cls, classes: Iterable[str], senses: Mapping[str, str] | None = None) -> Self:
        """The WordNet nouns above `classes`, which are ids (n02084071, dog.n.01) or names.

        A name with several senses is an error that lists them; `senses` pins a name to an id.
        Nodes are named like dog.n.01.
        """
        from univfast.data.semantics.wordnet import wordnet_graph  # NLTK takes a second to import.

        return cls(*wordnet_graph(classes, senses or {}))

    @classmethod
    def from_csv(cls, path: str | os.PathLike[str]) -> Self:
        """Read columns `class`, `parent` and perhaps `level`; or `class` and ever broader ones."""
        parents, levels = read_hierarchy(path)
        try:
            return cls(parents, levels or None)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    @property
    def nodes(self) -> list[str]:
        """Every node, parents before their children."""
        return list(self._depths)

    def __contains__(self, name: object) -> bool:
        return name in self.classes or name in self._parents

    def __repr__(self) -> str:
        return f"Hierarchy({len(self.classes)} classes, {len(self._parents)} nodes)"

    def node(self, name: str) -> str:
        """The node that a label stands for."""
        if name not in self:
            raise ValueError(f"{name!r} is not in the hierarchy")
        return self.classes.get(name, name)

    def parents(self, name: str) -> list[str]:
        """The nodes directly above it."""
        return list(self._parents[self.node(name)])

    def ancestors(self, name: str) -> list[str]:
        """All that `name` is a kind of: nearest first, ties by name."""
        found: dict[str, None] = {}
        step = self.parents(name)
        while step:
            found.update(dict.fromkeys(step))
            step = sorted({p for node in step for p in self._parents[node] if p not in found})
        return list(found)

    def depth(self, name: str) -> int:
        """Steps from a root, by the longest way: an ancestor is always less deep."""
        return self._depths[self.node(name)]

    def at_depth(self, name: str, depth: int) -> str:
        """The nearest ancestor `depth` steps under a root; the node itself if it is no deeper."""
        _check_steps("depth", depth)
        return next((a for a in self.ancestors(name) if self._depths[a] == depth), self.node(name))

    def at_height(self, name: str, height: int) -> str:
        """The ancestor `height` steps up the longest way to a root; that root if it comes first."""
        _check_steps("height", height)
        node = self.node(name)
        for _ in range(min(height, self._depths[node])):
            node = max(self._parents[node], key=self._depths.__getitem__)
        return node

    def at_level(self, name: str, level: str) -> str:
        """The deepest "basic" or "superordinate" node at or above `name`, or else its own."""
        if level not in LEVELS[1:]:
            raise ValueError(f"level must be 'basic' or 'superordinate', got {level!r}")
        node = self.node(name)
        marked = (a for a in (node, *self.ancestors(name)) if self._marks.get(a) == level)
        return max(marked, key=self._depths.__getitem__, default=node)

    def level(self, name: str) -> str:
        """One of `LEVELS`. A class that has no basic level above or under it is its own."""
        node = self.node(name)
        if node in self._marks:
            return self._marks[node]
        if self.at_level(name, "basic") != node:
            return "subordinate"
        return "superordinate" if node in self._general else "basic"

    @cached_property
    def _general(self) -> set[str]:
        """The nodes that are no class, or that have a basic or superordinate one under them."""
        marked = (node for node, level in self._marks.items() if level != "subordinate")
        above = {ancestor for node in marked for ancestor in self.ancestors(node)}
        return above | (self._parents.keys() - set(self.classes.values()))


def check_hierarchy(hierarchy: object) -> None:
    if not isinstance(hierarchy, Hierarchy):
        raise TypeError(f"hierarchy must be a Hierarchy, got {type(hierarchy).__name__}")


def _as_graph(parents: Mapping[str, str | Iterable[str] | None]) -> dict[str, list[str]]:
    if not isinstance(parents, Mapping):
        raise TypeError(
            f"parents must map each name to its parents, got {type(parents).__name__}: "
            "see also Hierarchy.from_csv and Hierarchy.from_wordnet"
        )
    if not parents:
        raise ValueError("a hierarchy needs at least one class")
    graph = {}
    for child, given in parents.items():
        if isinstance(given, Iterable) and not isinstance(given, str):
            above = list(given)
        else:
            above = [] if given is None else [given]
        if not all(isinstance(name, str) for name in (child, *above)):
            raise TypeError(f"names must be strings, got {child!r}: {given!r}")
        graph[str(child)] = sorted(set(map(str, above)))
    roots = {parent for above in graph.values() for parent in above} - graph.keys()
    return graph | {root: [] for root in sorted(roots)}


def _depths(graph: dict[str, list[str]]) -> dict[str, int]:
    depths: dict[str, int] = {}
    try:
        for node in graphlib.TopologicalSorter(graph).static_order():
            depths[node] = 1 + max((depths[parent] for parent in graph[node]), default=-1)
    except graphlib.CycleError as error:
        cycle = " is a ".join(reversed(error.args[1]))
        raise ValueError(f"the hierarchy has a cycle: {cycle}") from None
    return depths


def _check_steps(name: str, steps: int) -> None:
    if not hasattr(steps, "__index__") or steps < 0:
        raise ValueError(f"{name} must be a whole number from 0, got {steps!r}")
