"""From a module to an ONNX file."""

from __future__ import annotations

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx
import torch
from torch import nn

from .._engine import RefusedError

# TensorRT 8.2, the last for the first Jetson Nano, reads opsets up to 13.
OLDEST_OPSET = 11
_NEWEST_OPSET = 20


class Signature(NamedTuple):
    input: str
    outputs: Sequence[str]
    oldest_opset: int = OLDEST_OPSET
    rows: str | None = None  # names the outputs' first axis, if its length varies


def traced(
    graph: nn.Module, signature: Signature, size: tuple[int, int], opset: int | None, metadata: Mapping[str, str]
) -> bytes:
    """`graph` takes one image of `size`. Its operations must not depend on the pixels, other than through tensors."""
    opset = signature.oldest_opset if opset is None else opset
    if not signature.oldest_opset <= opset <= _NEWEST_OPSET:
        raise RefusedError(
            f"--opset {opset}: this model takes an opset from {signature.oldest_opset} to {_NEWEST_OPSET}"
        )
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # They are about the exporter's age and about sizes taken as constants, neither of which a user can act on.
        warnings.simplefilter("ignore")
        try:
            torch.onnx.export(
                graph.eval(),
                (torch.zeros(1, 3, size[1], size[0]),),
                buffer,  # type: ignore[arg-type]
                input_names=[signature.input],
                output_names=signature.outputs,
                opset_version=opset,
                dynamic_axes={name: {0: signature.rows} for name in signature.outputs if signature.rows},
                # The newer exporter starts at opset 18.
                dynamo=False,
            )
        except torch.onnx.OnnxExporterError as error:
            reason = str(error).partition("\n")[0]
            raise RefusedError(
                f"this model cannot be written at opset {opset} ({reason}); try a higher --opset"
            ) from error
    model = onnx.load_from_string(buffer.getvalue())
    onnx.helper.set_model_props(model, dict(metadata))
    content: bytes = model.SerializeToString()
    return content
