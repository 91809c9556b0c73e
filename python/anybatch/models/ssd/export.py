"""SSD as ONNX, in the form that jetson-inference's detectNet runs, and as a checkpoint of pytorch-ssd."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ..base.export import Exported, ExportRequest, saved_by_pytorch
from ..base.onnx import Signature, traced
from .network import PIXEL_MEAN, PIXEL_STD, Network
from .priors import PUBLISHED_SIZE, check_size, decode, priors, shown


class _Graph(nn.Module):
    def __init__(self, network: Network, size: tuple[int, int]) -> None:
        super().__init__()
        self.network, self._priors = network, priors(*size, torch.float32, torch.device("cpu"))[None]
        # TensorRT 8.2 cannot read a Pad whose amounts are computed, so these convolutions pad in the usual way.
        for extra in self.network.extras:
            own = extra.get_submodule("2")
            assert isinstance(own, nn.Conv2d)
            plain = nn.Conv2d(own.in_channels, own.out_channels, 3, stride=2, padding=1)
            plain.load_state_dict(own.state_dict())
            extra.add_module("2", plain)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits, offsets = self.network(images)
        return logits.softmax(dim=2), decode(offsets, self._priors)


def as_onnx(network: Network, request: ExportRequest) -> Exported:
    size, trained, warning = request.size, request.trained_size, None
    assert size is not None
    check_size(trained, size)
    if trained and trained != size:
        warning = f"the model was trained at {shown(trained)}, and has other priors at {shown(size)}"
    model = traced(
        _Graph(network, size), Signature("input_0", ("scores", "boxes"), "ssd", PIXEL_MEAN, PIXEL_STD), request, {}
    )
    return Exported(model, warning=warning)


def as_checkpoint(network: Network, request: ExportRequest) -> Exported:
    size, warning = request.trained_size, None
    if size is None or size[0] != size[1]:
        warning = "pytorch-ssd has priors only for square images, so it can only fine-tune these weights"
    elif size != PUBLISHED_SIZE:
        warning = f"a checkpoint does not record its image size, so give pytorch-ssd --resolution {size[0]}"
    return Exported(saved_by_pytorch(network.state_dict()), warning=warning)
