"""The forms of an exported file, each of which can write a traced program and run what it wrote."""

import io
import os
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram

from univfast.evaluation.predictor.standalone import OUTPUT

_ONNX_LIBRARIES = ("onnx", "onnxscript", "onnxruntime")
_ONNX_OPSET = 18  # The oldest that torch writes directly.
_MAX_ONNX_BYTES = 2**31 - 2**24  # Protobuf's limit, less room for the graph.


class Format(NamedTuple):
    write: Callable[[ExportedProgram, Sequence[str], Mapping[str, str]], bytes]
    load: Callable[[bytes], Callable[..., Tensor]]


def format_of(path: Path) -> Format:
    """Raise unless the suffix is known, and its libraries are installed."""
    suffix = path.suffix.lower()
    if suffix == ".pt2":
        return Format(_write_pt2, _load_pt2)
    if suffix != ".onnx":
        raise ValueError(f"the name of an exported file must end in .onnx or .pt2, got {path}")
    if missing := [name for name in _ONNX_LIBRARIES if find_spec(name) is None]:
        raise ValueError(
            f"exporting to ONNX needs {', '.join(missing)}: "
            "run pip install 'univfast[onnx]', or export to .pt2"
        )
    # ONNX Runtime reports to its makers, unless it finds this when it starts.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return Format(_write_onnx, _load_onnx)


def _write_pt2(
    program: ExportedProgram, inputs: Sequence[str], metadata: Mapping[str, str]
) -> bytes:
    program = _pruned(program)
    program.example_inputs = None
    torch.export.save(program, content := io.BytesIO(), extra_files=dict(metadata))
    return content.getvalue()


def _pruned(program: ExportedProgram) -> ExportedProgram:
    """Without the layers after those that are read, which may be most of a network."""
    program = program.run_decompositions({})  # With nothing in place, unused steps are dropped.
    specs = program.graph_signature.input_specs
    for node, spec in list(zip(program.graph.find_nodes(op="placeholder"), specs, strict=True)):
        if spec.target and not node.users:
            program.graph.erase_node(node)
            specs.remove(spec)
            program.state_dict.pop(spec.target, None)
            program.constants.pop(spec.target, None)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    return program


def _load_pt2(content: bytes) -> Callable[..., Tensor]:
    return torch.export.load(io.BytesIO(content)).module()


def _write_onnx(
    program: ExportedProgram, inputs: Sequence[str], metadata: Mapping[str, str]
) -> bytes:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    size = sum(tensor.nbytes for tensor in program.state_dict.values())
    if size > _MAX_ONNX_BYTES:
        raise ValueError(
            f"its {size / 2**30:.1f} GiB are over the 2 GiB of one ONNX file: use .pt2"
        )
    converted = torch.onnx.export(
        program,
        input_names=inputs,
        output_names=[OUTPUT],
        opset_version=_ONNX_OPSET,
        custom_translation_table={torch.ops.aten.sort.stable: _stable_sort},
        verbose=False,
    )
    assert converted is not None
    model = converted.model
    ClearMetadataAndDocStringPass()(model)
    for value in (*model.graph.inputs, *model.graph.outputs):
        assert value.shape is not None
        value.shape = type(value.shape)(["batch", *value.shape[1:]])
    model.metadata_props.update(metadata)
    return converted.model_proto.SerializeToString()


def _stable_sort(self: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """Torch has no translation of it. ONNX's TopK puts the lower index first among equals."""
    from onnxscript import opset18

    dim %= len(self.shape)
    length = opset18.Shape(self, start=dim, end=dim + 1)
    return opset18.TopK(self, length, axis=dim, largest=descending)


def _load_onnx(content: bytes) -> Callable[..., Tensor]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])

    def run(*images: Tensor) -> Tensor:
        feed = {own.name: i.numpy() for own, i in zip(session.get_inputs(), images, strict=True)}
        return torch.from_numpy(session.run([OUTPUT], feed)[0])

    return run
