"""Ultralytics' layouts: finding one, and building it as data. Ultralytics itself would evaluate some of its strings."""

from __future__ import annotations

import ast
import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]
from torch import nn

from ..._engine import out_of_memory, read_text
from ..._ultralytics import ultralytics
from ...weights import files

Layout = dict[str, Any]

_MOST_BYTES, _MOST_VALUES, _MOST_REPEATS = 1 << 20, 20_000, 100
# What Ultralytics reads of a layout. `nc` is replaced by the data's number of classes.
_KEYS = ("nc", "scale", "scales", "depth_multiple", "width_multiple", "activation", "end2end", "reg_max")
_SECTIONS = ("backbone", "head")
_HEADS = {"Detect": "Detection", "v10Detect": "Detection", "Segment": "Segmentation", "Segment26": "Segmentation"}
# By the start of the head's name.
_OTHER_HEADS = {
    "Pose": "a pose model",
    "OBB": "a model of oriented boxes",
    "Classify": "a classifier",
    "Semantic": "a model for semantic segmentation",
    "Depth": "a depth model",
    "World": "a model with text prompts",
    "YOLOE": "a model with text prompts",
    "RTDETR": "Ultralytics' RT-DETR; take RT-DETR from the hub, as in --model hf:PekingU/rtdetr_v2_r18vd",
}
# From the start of a layer's name to the package that has it.
_PACKAGES = {"nn": "torch.nn", "torchvision.ops": "torchvision.ops", "": "ultralytics.nn.tasks"}
# A name's size, which the name of its file may lack: yolo11s-seg is yolo11-seg.yaml at size s.
_SIZE = re.compile(r"(yolov?\d+)([nslmx])")


def is_checkpoint(name: str) -> bool:
    return name.lower().endswith(".pt")


def _plain(value: object, room: Iterator[int]) -> Any:
    """A copy of values that JSON can hold. YAML's aliases, and a pickle's, could make it endless."""
    if next(room, None) is None:
        raise ValueError(f"its layout has more than {_MOST_VALUES} values")
    if isinstance(value, (list, tuple)):
        return [_plain(each, room) for each in value]
    if isinstance(value, dict):
        return {str(key): _plain(each, room) for key, each in value.items()}
    if not isinstance(value, (bool, int, float, str, type(None))):
        raise ValueError("its layout has a value that is not a number, a word or a list; write it as one")
    return value


def _essentials(content: object) -> Layout:
    if not isinstance(content, dict) or not all(isinstance(content.get(key), list) for key in _SECTIONS):
        is_data = isinstance(content, dict) and "train" in content
        cause = "it describes a dataset" if is_data else "it has no lists named `backbone` and `head`"
        raise ValueError(f"{cause}; give an Ultralytics model layout, or a name from `anybatch models`")
    if "anchors" in content:
        raise ValueError("it is for the YOLOv5 repository's head with anchors; take Ultralytics' yolov5nu to yolov5xu")
    if not isinstance(content.get("scales"), (dict, type(None))):
        raise ValueError("`scales` must have a line for each size, such as `n: [0.5, 0.25, 1024]`")
    try:
        own = {key: content[key] for key in (*_KEYS, *_SECTIONS) if content.get(key) is not None}
        layout: Layout = _plain(own, iter(range(_MOST_VALUES)))
    except RecursionError:
        raise ValueError("its layout contains itself; replace the alias with its value") from None
    return layout


def _from_yaml(path: Path) -> Layout:
    size = _SIZE.search(path.stem)
    file = path if path.exists() or not size else path.with_stem(_SIZE.sub(r"\1", path.stem, count=1))
    if not file.is_file():
        raise ValueError("there is no such file; correct the path, or choose from `anybatch models`")
    if file.stat().st_size > _MOST_BYTES:
        raise ValueError("at over 1 MiB, it is too large for a layout")
    try:
        layout = _essentials(yaml.safe_load(read_text(str(file))))
    except (yaml.YAMLError, RecursionError) as error:
        place = f"line {mark.line + 1}: " if (mark := getattr(error, "problem_mark", None)) else ""
        raise ValueError(f"{place}{getattr(error, 'problem', None) or error}; correct the YAML") from None
    return layout | {"scale": size[2]} if size else layout


def built_in(name: str) -> Layout:
    folder = Path(str(ultralytics("cfg").__file__)).parent / "models"
    # The names of YOLOv3's and YOLOv5's weights end in `u`, and have `6` for P6.
    stem = re.sub(r"(?<=[nslmx])6$", "-p6", name.removesuffix("u"))
    generation = re.findall(r"v?\d+", stem)[0]
    return _from_yaml(folder / generation / f"{stem}.yaml")


def read(name: str) -> tuple[str, Layout]:
    """The file's absolute path, and the layout that a YAML file or a checkpoint holds."""
    path = Path(name).expanduser().absolute()
    if not is_checkpoint(name) or not path.is_file():
        return str(path), _from_yaml(path)
    if (content := files.read(str(path)).attributes.get("yaml")) is None:
        raise ValueError("it has weights but no Ultralytics layout; name the model with --model, and it with --weights")
    return str(path), _essentials(content)


def _is_layer(name: str) -> bool:
    home, _, own = name.rpartition(".")
    found = vars(import_module(_PACKAGES[home])).get(own) if home in _PACKAGES else None
    # Ultralytics' whole models are there too, and they would load another layout.
    is_block = home or getattr(found, "__module__", "").startswith("ultralytics.nn.modules.")
    return bool(is_block) and isinstance(found, type) and issubclass(found, nn.Module)


def _sizes(layout: Layout) -> list[list[Any]]:
    return [each for each in layout.get("scales", {}).values() if isinstance(each, list) and each]


def unused_layers(layout: Layout) -> list[int]:
    """A layer that was inserted without renumbering the later inputs leaves some."""
    inputs = [row[0] if isinstance(row[0], list) else [row[0]] for row in layout["backbone"] + layout["head"]]
    used = {each if each >= 0 else index + each for index, own in enumerate(inputs) for each in own}
    return [index for index in range(len(inputs) - 1) if index not in used]


def torchvision_layers(layout: Layout) -> list[list[Any]]:
    """The arguments of each layer for which Ultralytics would download torchvision's weights."""
    layers = (arguments for _, _, module, arguments in layout["backbone"] + layout["head"] if module == "TorchVision")
    return [arguments for arguments in layers if arguments[2:3] not in ([None], ["None"])]


def _check_layers(layout: Layout) -> None:
    # Ultralytics replaces an argument that names one of its own variables with that variable.
    parser = ultralytics("nn.tasks").parse_model.__code__
    variables = {*parser.co_varnames, *parser.co_cellvars} - {"nc"}
    depths = [layout.get("depth_multiple"), *(each[0] for each in _sizes(layout))]
    depth = max([1, *(each for each in depths if isinstance(each, (int, float)))])
    for index, row in enumerate(layout["backbone"] + layout["head"]):
        match row:
            # Early YOLOv9 checkpoints begin with this layer, which Ultralytics renames.
            case [_, _, "Silence", []] if index == 0:
                pass
            case [_, int(repeats), str(module), list(arguments)]:
                if not _is_layer(module):
                    raise ValueError(
                        f"layer {index} is `{module}`, which is no layer of Ultralytics or torch.nn; for a layer of "
                        "your own, subclass anybatch.Detector"
                    )
                if repeats > 1 and repeats * depth > _MOST_REPEATS:
                    raise ValueError(f"layer {index} has {repeats * depth:.0f} repeats; the limit is {_MOST_REPEATS}")
                if named := [each for each in arguments if isinstance(each, str) and each in variables]:
                    raise ValueError(f"layer {index} has the argument `{named[0]}`; write its value, or `nc`")
            case _:
                raise ValueError(f"layer {index} is {row!r:.80}; write it as [from, repeats, module, [arguments]]")


def _model_class(layout: Layout) -> Any:
    match layout["head"][-1:]:
        case [[_, _, str(head), _]] if head in _HEADS:
            return getattr(ultralytics("nn.tasks"), f"{_HEADS[head]}Model")
        case [[_, _, str(head), _]] if kinds := [_OTHER_HEADS[key] for key in _OTHER_HEADS if head.startswith(key)]:
            raise ValueError(f"anybatch trains YOLO's detectors and instance segmenters, and this is {kinds[0]}")
    raise ValueError(f"its last layer must be one of {', '.join(_HEADS)}")


def _activation(text: object) -> nn.Module:
    """From text such as `nn.LeakyReLU(0.1)`, which is parsed and never evaluated."""
    kinds = {f"nn.{name}": getattr(nn, name) for name in (*nn.modules.activation.__all__, "Identity")}
    with suppress(SyntaxError, ValueError, KeyError, TypeError):
        if isinstance(call := ast.parse(str(text), mode="eval").body, ast.Call):
            kind = kinds[ast.unparse(call.func).removeprefix("torch.")]
            keywords = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
            made: nn.Module = kind(*map(ast.literal_eval, call.args), **keywords)
            return made
    raise ValueError(f"`activation` is {text!r:.80}; write an activation of torch.nn, such as nn.LeakyReLU(0.1)")


@contextmanager
def _default_activation(text: object) -> Iterator[None]:
    conv = ultralytics("nn.modules").Conv
    earlier, conv.default_act = conv.default_act, _activation(text) if text else conv.default_act
    try:
        yield
    finally:
        conv.default_act = earlier


def network(layout: Layout, classes: int) -> Any:
    """Raises `ValueError` if the layout cannot be built."""
    layout = _essentials(layout) | {"nc": classes}
    model_class = _model_class(layout)
    _check_layers(layout)
    if (scale := layout.get("scale")) and layout.get("scales") and str(scale) not in layout["scales"]:
        raise ValueError(f"its size is `{scale}`, which `scales` lacks; choose from {', '.join(layout['scales'])}")
    for arguments in torchvision_layers(layout):
        arguments[2:3] = [None]
    with _default_activation(activation := layout.pop("activation", None)):
        try:
            built = model_class(copy.deepcopy(layout), verbose=False)
        # A wrong layout can fail in any way.
        except Exception as error:
            if out_of_memory(error) is not None:
                raise
            reason = f"{type(error).__name__}: {error!s:.200}"
            raise ValueError(f"Ultralytics cannot build it ({reason}); check the layers' arguments") from error
    built.yaml |= {"activation": activation} if activation else {}
    return built
