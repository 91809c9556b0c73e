"""Exported files, in onnxruntime and in Ultralytics."""

import onnx
import onnxruntime
import pytest
import torch
from anybatch import RefusedError
from anybatch._ultralytics import ultralytics
from anybatch.training.export import serialise
from torchvision.ops import batched_nms
from trained import CLASSES, detect, exported, pictures, recipe_for, saved, trained

# Each is in the operator table of TensorRT 8.2's ONNX parser.
PLAIN_OPERATORS = {"Add", "Concat", "Constant", "Conv", "Div", "Exp", "Mul", "Relu", "Reshape", "Slice", "Softmax"}
PLAIN_OPERATORS |= {"Sub", "Transpose"}


def run_of(name, folder, **changes):
    model = trained(recipe := recipe_for(name, **changes))
    return model, saved(model, recipe, folder)


@pytest.fixture(scope="module")
def ssd(tmp_path_factory):
    return run_of("ssd-mobilenet", tmp_path_factory.mktemp("ssd"), imgsz="300")


@pytest.fixture(scope="module")
def yolo(tmp_path_factory):
    return run_of("yolov8n", tmp_path_factory.mktemp("yolo"), imgsz="128x90")


def session_of(path):
    onnx.checker.check_model(path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def run(**inputs):
        outputs = session.run(None, {name: each.numpy() for name, each in inputs.items()})
        return {each.name: torch.from_numpy(value) for each, value in zip(session.get_outputs(), outputs, strict=True)}

    return run


def test_ssd_in_onnx_is_what_jetson_inference_expects(ssd, tmp_path):
    model, recipe = ssd
    path = exported(recipe, "onnx", tmp_path / "ssd.onnx", (300, 300))
    stored = onnx.load(path)
    assert stored.opset_import[0].version <= 13
    assert {node.op_type for node in stored.graph.node} <= PLAIN_OPERATORS
    ports = [*stored.graph.input, *stored.graph.output]
    shapes = [(each.name, [axis.dim_value for axis in each.type.tensor_type.shape.dim]) for each in ports]
    assert shapes == [("input_0", [1, 3, 300, 300]), ("scores", [1, 3000, 4]), ("boxes", [1, 3000, 4])]
    images = pictures(1, 300, 300, seed=1)
    found = session_of(path)(input_0=(images - 127) / 128)
    with torch.no_grad():
        wanted = model.predict(images)
    torch.testing.assert_close(found["scores"][..., 1:], wanted.scores, rtol=0, atol=1e-4)
    torch.testing.assert_close(found["boxes"] * 300, wanted.boxes, rtol=0, atol=0.02)


def assert_ultralytics_finds(path, model, recipe):
    images = pictures(1, 128, 96, seed=1)
    with torch.no_grad():
        found = model.predict(images / 255)
    scores, classes = found.scores[0].max(dim=1)
    kept = batched_nms(found.boxes[0], scores, classes, 0.4)
    boxes, scores, classes = (each[kept[scores[kept] > 0.2]] for each in (found.boxes[0], scores, classes))
    picture = images[0].permute(1, 2, 0).flip(2).byte().numpy()
    result = ultralytics("models").YOLO(path).predict(picture, conf=0.2, iou=0.4, max_det=300, device="cpu")[0]
    assert list(result.names.values()) == CLASSES
    assert len(scores) > 3
    assert result.boxes.cls.tolist() == classes.tolist()
    torch.testing.assert_close(result.boxes.conf, scores, rtol=0, atol=1e-4)
    inside = boxes.clamp(min=0).minimum(torch.tensor([128, 96] * 2))
    torch.testing.assert_close(result.boxes.xyxy, inside, rtol=0, atol=0.02)


def test_yolo_in_onnx_gives_our_outputs(yolo, tmp_path):
    model, recipe = yolo
    path = exported(recipe, "onnx", tmp_path / "yolo.onnx", (128, 96), 13)
    images = pictures(1, 128, 96, seed=2) / 255
    with torch.no_grad():
        wanted = model.network(images)[0]
    torch.testing.assert_close(session_of(path)(images=images)["output0"], wanted, rtol=1e-4, atol=1e-4)
    assert_ultralytics_finds(path, model, recipe)


def test_ultralytics_opens_its_checkpoint(yolo, tmp_path):
    model, recipe = yolo
    path = exported(recipe, "ultralytics", tmp_path / "yolo.pt", trained_size=(128, 90))
    assert torch.load(path, weights_only=False)["train_args"]["imgsz"] == [96, 128]
    assert_ultralytics_finds(path, model, recipe)


@pytest.mark.parametrize(("name", "backbone"), [("faster-rcnn", "resnet50"), ("mask-rcnn", "resnet10t")])
def test_rcnn_in_onnx_gives_our_detections(tmp_path, name, backbone):
    model, recipe = run_of(name, tmp_path, backbone=backbone)
    run = session_of(exported(recipe, "onnx", tmp_path / "rcnn.onnx", (160, 96)))
    for seed in (1, 2):
        images = pictures(1, 160, 96, seed)
        boxes, scores, classes, masks = detect(model, images, [(160, 96)], recipe["eval"])[0]
        found = run(images=images)
        assert len(scores) > 3
        assert torch.equal(found.pop("labels"), classes)
        torch.testing.assert_close(found.pop("boxes"), boxes, rtol=0, atol=0.01)
        wanted = {"scores": scores} | ({"masks": masks} if name == "mask-rcnn" else {})
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-4)


def test_rcnn_in_onnx_may_find_nothing(tmp_path):
    _, recipe = run_of("mask-rcnn", tmp_path, eval={"conf": 1.0, "iou": 0.5, "max_det": 5})
    found = session_of(exported(recipe, "onnx", tmp_path / "rcnn.onnx", (64, 64), 17))(images=pictures(1, 64, 64))
    assert [each.shape for each in found.values()] == [(0, 4), (0,), (0,), (0, 28, 28)]


def test_an_old_opset_and_weights_of_other_classes_are_refused(ssd, tmp_path):
    with pytest.raises(RefusedError, match="an opset from 11 to 20"):
        exported(ssd[1], "onnx", tmp_path / "a.onnx", (300, 300), 9)
    with pytest.raises(RefusedError, match="lacks classification_headers"):
        exported(ssd[1] | {"classes": ["cat"]}, "pytorch-ssd", tmp_path / "a.pth")


def test_ssd_keeps_the_priors_that_it_was_trained_with(ssd, tmp_path):
    with pytest.raises(RefusedError, match="other priors at 300x300"):
        exported(ssd[1], "onnx", tmp_path / "a.onnx", (512, 512), trained_size=(300, 300))
    assert "--resolution 200" in serialise(ssd[1], "pytorch-ssd", "a.pth", None, (200, 200), None).warning


@pytest.mark.parametrize("removal", ["keyword", "module", "ignored"])
def test_a_pytorch_without_the_torchscript_exporter_is_refused(ssd, tmp_path, monkeypatch, removal):
    export = torch.onnx.export

    def later(*arguments, **keywords):
        if removal == "ignored":
            # The newer exporter keeps opset 18 when it cannot convert a graph.
            return export(*arguments, **keywords | {"opset_version": 18})
        raise TypeError("unexpected keyword argument 'dynamo'") if removal == "keyword" else ImportError("no module")

    monkeypatch.setattr(torch.onnx, "export", later)
    with pytest.raises(RefusedError, match=r"TorchScript exporter.*pip install 'torch<2\.17'"):
        exported(ssd[1], "onnx", tmp_path / "a.onnx", (300, 300))
