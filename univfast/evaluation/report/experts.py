"""Which stages and poolings carried each task, for the best pair that weighs experts."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple


class PartWeights(NamedTuple):
    name: str
    stages: dict[str, dict[str, float]]  # By stage, then by pooling.
    poolings: Mapping[str, float]  # The total of each.
    heaviest: dict[str, Any]


def expert_tables(
    ranking: Iterable[str], probes: Mapping[str, Mapping[str, Any]]
) -> tuple[str, dict[str, list[PartWeights]]] | None:
    """The pair, and its parts' weights by task."""
    for pair in ranking:
        experts = {task: own["experts"] for task, own in probes[pair].items() if "experts" in own}
        if experts:
            return pair, {task: _by_part(own) for task, own in experts.items()}
    return None


def _by_part(experts: list[dict[str, Any]]) -> list[PartWeights]:
    parts = []
    for name in dict.fromkeys(expert["part"] for expert in experts):
        own = [expert for expert in experts if expert["part"] == name]
        stages: dict[str, dict[str, float]] = defaultdict(dict)
        poolings: Counter[str] = Counter()
        for expert in own:
            stages[expert["stage"]][expert["pooling"]] = expert["weight"]
            poolings[expert["pooling"]] += expert["weight"]
        parts.append(PartWeights(name, stages, poolings, max(own, key=lambda e: e["weight"])))
    return parts
