"""The state of a run between epochs, and the file that holds it."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from univfast.common.files import write_atomically
from univfast.common.records import Record, as_arrays


@dataclass
class History:
    """Each epoch's mean loss, and its validation score if there is one."""

    losses: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)


@dataclass
class State:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    identity: dict[str, Any]  # What another run would differ in.
    history: History = field(default_factory=History)
    best: dict[str, Tensor] = field(default_factory=dict)
    recomputes_statistics: bool = True  # A run from an early file ends as it began, without.

    def add_score(self, score: float) -> None:
        """Remember the weights if no earlier ones scored as high. NaN is never the best."""
        if not (math.isnan(score) or any(earlier >= score for earlier in self.history.scores)):
            weights = self.model.state_dict()
            self.best = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}
        self.history.scores.append(score)

    def save(self, path: Path) -> None:
        moments = self.optimizer.state_dict()["state"]
        arrays = as_arrays("model", self.model) | as_arrays("best", self.best)
        for index, own in moments.items():
            arrays |= as_arrays(f"optimizer.{index}", own)
        notes = {
            "run": self.identity,
            "history": asdict(self.history),
            "moments": list(moments),
            "recomputes_statistics": self.recomputes_statistics,
        }
        write_atomically({path: Record(arrays, notes).to_bytes()})

    def restore(self, path: Path) -> None:
        try:
            record = Record.from_bytes(path.read_bytes())
            theirs = record.notes.get("run", {})
            if changed := [name for name, own in self.identity.items() if theirs.get(name) != own]:
                raise ValueError(f"it is from a run with other {', '.join(changed)}")
        except ValueError as error:
            raise ValueError(
                f"cannot resume from {path}: {error}. Delete it, or choose another folder."
            ) from None
        self.model.load_state_dict(record.tensors("model"))
        moments = {index: record.tensors(f"optimizer.{index}") for index in record.notes["moments"]}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        for parameter, own in self.optimizer.state.items():
            # Fused optimizers walk the memory, so a channels-last weight needs moments to match.
            for name in [name for name, moment in own.items() if moment.ndim > 1]:
                own[name] = torch.empty_like(parameter).copy_(own[name])
        self.history, self.best = History(**record.notes["history"]), record.tensors("best")
        self.recomputes_statistics = record.notes.get("recomputes_statistics", False)
