"""Trace a predictor into one file that runs without univfast, and check it before it is kept."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx import GraphModule

from univfast.common.files import prepare_folder, write_atomically
from univfast.evaluation.predictor.formats import format_of
from univfast.evaluation.predictor.parts import ReadyPart
from univfast.evaluation.predictor.standalone import Standalone
from univfast.features.backbones.descriptor_grids import DescriptorGrid
from univfast.features.backbones.precision import sample_photographs
from univfast.ops.backends import twins_only

_TOLERANCE = 0.005  # In probability.
_TRACED_BATCH = 2  # Torch takes a size of 1 for a constant.
_CHECKED_BATCHES = (1, 5)


def check_exportable(predictor: nn.Module, path: Path) -> None:
    """Raise what can be told without tracing."""
    parts = list(predictor.modules())
    if names := [part.name for part in parts if isinstance(part, ReadyPart)]:
        raise ValueError(f"{names[0]} cannot be exported, since ready features have no network")
    if names := [part.descriptor for part in parts if isinstance(part, DescriptorGrid)]:
        raise ValueError(
            f"{' and '.join(dict.fromkeys(names))} cannot be exported, since local descriptors "
            "need univfast's own code: choose a model that is made of networks"
        )
    format_of(path)
    prepare_folder(path.parent, path.name)


def export_predictor(predictor: nn.Module, path: Path) -> None:
    """See `Predictor.export`."""
    check_exportable(predictor, path)
    form, standalone = format_of(path), Standalone(predictor)
    pixels = standalone.pixels(sample_photographs()[: sum(_CHECKED_BATCHES)])
    batches = list(zip(*(own.split(_CHECKED_BATCHES) for own in pixels), strict=True))
    expected = _run(standalone, batches)
    try:
        with _quietly():
            program = _trace(standalone, tuple(own[:_TRACED_BATCH].clone() for own in pixels))
            content = form.write(program, list(standalone.inputs), standalone.metadata())
            found = _run(form.load(content), batches)
    except Exception as error:  # The tracer, the converter and the runtime share no type.
        raise ValueError(
            f"this model cannot be exported to {path.suffix}: {_cause(error)}"
        ) from error
    _check_agreement(found, expected)
    write_atomically({path: content})


def _trace(standalone: Standalone, images: tuple[Tensor, ...]) -> ExportedProgram:
    shapes, batch = ShapesCollection(), Dim("batch", min=1)
    for own in images:
        shapes[own] = {0: batch}
    with twins_only(), torch.no_grad():
        program = torch.export.export(standalone, images, dynamic_shapes=shapes, strict=False)
    graphs = (own.graph for own in program.graph_module.modules() if isinstance(own, GraphModule))
    for node in (node for graph in graphs for node in graph.nodes):
        if getattr(node.target, "namespace", None) == "univfast":
            raise ValueError(f"{node.target} would need univfast to run")
    return program


@torch.no_grad()
def _run(model: Callable[..., Tensor], batches: Sequence[Sequence[Tensor]]) -> Tensor:
    return torch.cat([model(*batch) for batch in batches])


def _check_agreement(found: Tensor, expected: Tensor) -> None:
    """Rounding may tip a neighbour or a concept over the edge for one image, but not for two."""
    errors = (found - expected).abs().amax(dim=1)
    if not errors.isfinite().all() or errors.sort().values[-2] > _TOLERANCE:
        raise ValueError(
            f"the exported model's probabilities differ from the predictor's by "
            f"{errors.max():.2g}, so nothing was written: its network may do something that a "
            "trace cannot follow"
        )


def _cause(error: BaseException) -> str:
    """The first line of the innermost error, since the outer ones are pages of advice."""
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters remark on their own insides, and the result is checked anyway."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
