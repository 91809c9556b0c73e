"""From a module to an ONNX file."""

from __future__ import annotations

import io
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx
import torch
from torch import Tensor, nn

from ..._engine import RefusedError
from .export import Exported, ExportRequest

# TensorRT 8.2, the last for the first Jetson Nano, reads opsets up to 13.
OLDEST_OPSET = 11
_NEWEST_OPSET = 20
# The first with all that torchvision's detectors and attention layers need.
_OPSET_OF_PREDICTIONS = 17
_FIRST_UNTESTED_PYTORCH = "2.17"


class Signature(NamedTuple):
    input: str
    outputs: Sequence[str]
    layout: str = "detections"  # names the outputs' form, in the file's metadata
    # The input is (pixel value - mean) / std.
    mean: float = 0
    std: float = 255
    oldest_opset: int = OLDEST_OPSET
    rows: str | None = None  # names the outputs' first axis, if that is not the batch


def _trace(
    graph: nn.Module, signature: Signature, images: Tensor, opset: int, is_dynamic: bool = False
) -> onnx.ModelProto:
    axes = {name: {0: signature.rows} for name in signature.outputs if signature.rows}
    axes |= {name: {0: "batch"} for name in (signature.input, *signature.outputs) if is_dynamic}
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # They are about the exporter's age and about sizes taken as constants, neither of which a user can act on.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            graph.eval(),
            (images,),
            buffer,  # type: ignore[arg-type]
            input_names=[signature.input],
            output_names=list(signature.outputs),
            opset_version=opset,
            dynamic_axes=axes,
            # The newer exporter cannot reach the older opsets, or export torchvision's detectors: see docs/export.md.
            dynamo=False,
        )
    return onnx.load_from_string(buffer.getvalue())


def _require_exporter() -> None:
    """PyTorch has deprecated the TorchScript exporter. Tracing one layer tells its removal from a model's fault."""
    try:
        written = _trace(nn.ReLU(), Signature("x", ("y",)), torch.zeros(1), OLDEST_OPSET).opset_import[0].version
        if written != OLDEST_OPSET:
            raise ValueError(f"it wrote opset {written} when asked for {OLDEST_OPSET}")
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise RefusedError(
            f"ONNX export needs PyTorch's TorchScript exporter, which does not work in PyTorch {torch.__version__} "
            f"({reason}); export this run in an environment made with `pip install 'torch<{_FIRST_UNTESTED_PYTORCH}'`"
        ) from error


def traced(
    graph: nn.Module,
    signature: Signature,
    request: ExportRequest,
    metadata: Mapping[str, str],
    example: Tensor | None = None,
) -> bytes:
    """`graph` takes images of the request's size, like the one `example`. It must not depend on the pixels' values."""
    assert request.size is not None
    if signature.rows and request.batch not in (None, 1):
        raise RefusedError(
            "this model gives each image its own number of detections, so its ONNX file takes one image; leave out "
            "--batch"
        )
    size, opset = request.size, signature.oldest_opset if request.opset is None else request.opset
    if not signature.oldest_opset <= opset <= _NEWEST_OPSET:
        raise RefusedError(
            f"--opset {opset}: this model takes an opset from {signature.oldest_opset} to {_NEWEST_OPSET}"
        )
    _require_exporter()
    images = torch.zeros(1, 3, size[1], size[0]) if example is None else example
    try:
        count, is_dynamic = 1 if request.batch is None else request.batch or 2, request.batch == 0
        model = _trace(graph, signature, images.repeat(count, 1, 1, 1), opset, is_dynamic)
        if (
            is_dynamic
            and _trace(graph, signature, images.repeat(3, 1, 1, 1), opset, True).graph.node != model.graph.node
        ):
            raise RefusedError("this model's operations depend on the number of images; give --batch a number")
    except torch.onnx.OnnxExporterError as error:
        reason = str(error).partition("\n")[0]
        raise RefusedError(f"this model cannot be written at opset {opset} ({reason}); try a higher --opset") from error
    description = {**request.description, "mean": signature.mean, "std": signature.std, "outputs": signature.layout}
    onnx.helper.set_model_props(model, {**metadata, "anybatch": json.dumps(description, ensure_ascii=False)})
    content: bytes = model.SerializeToString()
    return content


class _Predictions(nn.Module):
    """A detector's `predict`, as a tuple of tensors. They are the first image's, unless candidates are `batched`."""

    def __init__(self, model: nn.Module, predict: Callable[[Tensor], Any], names: Sequence[str], batched: bool) -> None:
        super().__init__()
        self.model, self._predict, self._names, self._batched = model, predict, names, batched

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        # A copy, since `predict` may change its input.
        found = self._predict(images.clone())
        if hasattr(found, "scores"):
            return (found.boxes, found.scores) if self._batched else (found.boxes[0], found.scores[0])
        return tuple(found[0][name] for name in self._names)


def traced_predictions(
    model: nn.Module, predict: Callable[[Tensor], Any], has_masks: bool, request: ExportRequest
) -> Exported:
    """From RGB from 0 to 1, to what `predict` returns."""
    assert request.size is not None
    names = ["boxes", "scores", "labels", *["masks"] * has_masks]
    graph = _Predictions(model, predict, names, request.batch is not None).eval()
    # Smooth patches, on which a trained model finds more than on noise or on black.
    patches = nn.functional.interpolate(torch.rand(1, 3, 8, 8), request.size[::-1], mode="bilinear")
    found = graph(patches)
    signature = Signature("images", names, rows="detections")
    if len(found) < len(names):
        signature = Signature("images", names[:2], "candidates", rows="detections" if request.batch is None else None)
    request = request._replace(opset=_OPSET_OF_PREDICTIONS if request.opset is None else request.opset)
    content, on_black = (traced(graph, signature, request, {}, example) for example in (patches, patches * 0))
    # A trace keeps only the branch that its example took, and the Python numbers that the example gave.
    if onnx.load_from_string(content).graph.node != onnx.load_from_string(on_black).graph.node:
        raise RefusedError(
            "`predict` does other operations for other images, so when it is traced the ONNX file would be wrong; "
            "remove what depends on a tensor's values in Python, such as `if`, `len`, `.item()` and NumPy"
        )
    unchecked = "`predict` found nothing in the images that it was traced on; test the file on an image with objects"
    return Exported(content, warning=None if len(found[0]) else unchecked)
