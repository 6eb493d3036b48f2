"""Which stages and poolings carried each task, for the best pair that weighs experts."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple


class ExpertTable(NamedTuple):
    poolings: dict[str, float]  # The total weight of each.
    parts: dict[str, dict[str, dict[str, float]]]  # The weight by part, stage and pooling.
    heaviest: dict[str, Any]


def expert_tables(
    ranking: Iterable[str], probes: Mapping[str, Mapping[str, Any]]
) -> tuple[str, dict[str, ExpertTable]] | None:
    """The pair, and its tables by task."""
    for pair in ranking:
        if tables := {t: _table(o["experts"]) for t, o in probes[pair].items() if o.get("experts")}:
            return pair, tables
    return None


def _table(experts: list[dict[str, Any]]) -> ExpertTable:
    poolings: Counter[str] = Counter()
    parts: dict[str, Any] = defaultdict(lambda: defaultdict(dict))
    for expert in experts:
        poolings[expert["pooling"]] += expert["weight"]
        parts[expert["part"]][expert["stage"]][expert["pooling"]] = expert["weight"]
    return ExpertTable(poolings, parts, max(experts, key=lambda expert: expert["weight"]))
