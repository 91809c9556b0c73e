"""torchvision's RetinaNet on a ResNet-18: `anybatch train DATA --model retinanet.py:Retina`."""

import anybatch
import timm
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops.feature_pyramid_network import LastLevelP6P7


class Retina(anybatch.Detector):
    stride = 32
    defaults = {"imgsz": 512, "batch": 8, "epochs": 20, "lr": 3e-4, "clip_norm": 10}  # noqa: RUF012

    def __init__(self, classes: int, width: int = 256, imagenet: bool = True):
        super().__init__()
        resnet = timm.create_model("resnet18.a1_in1k", pretrained=imagenet)
        levels = {"layer2": "0", "layer3": "1", "layer4": "2"}
        backbone = BackboneWithFPN(resnet, levels, [128, 256, 512], width, LastLevelP6P7(width, width))
        self.net = RetinaNet(backbone, classes)
        # anybatch has resized and padded the images already.
        self.net.transform.resize = lambda image, target: (image, target)

    def loss(self, images, targets):
        terms = self.net(list(images), [{"boxes": each.boxes, "labels": each.labels} for each in targets])
        # Each term is a mean over images. As a total and a count, it can be summed over micro-batches and devices.
        return {name: anybatch.Mean(term * len(images), len(images)) for name, term in terms.items()}

    def predict(self, images):
        return self.net(list(images))
