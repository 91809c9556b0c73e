"""Reads a model from the hub or from a folder, as data: no code of the repository's, and no kernel from the hub."""

from __future__ import annotations

import importlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..._engine import RefusedError, out_of_memory, read_text
from ...weights.files import WeightsFile
from .kinds import KINDS, Kind

PREFIX = "hf:"
Json = dict[str, Any]

# Parts of keys that would choose code or kernels, or name the classes that the data's replace.
_DROPPED = ("auto_map", "_implementation", "custom_pipelines", "_name_or_path", "id2label", "label2id", "num_labels")
# transformers draws these for a whole batch at once.
_UNKEYED = ("layerdrop", "drop_path_rate")
_OF_PROCESSOR = ("do_normalize", "image_mean", "image_std", "size")


def library(module: str = "") -> Any:
    try:
        importlib.import_module("scipy")
        return importlib.import_module(f"transformers.{module}".removesuffix("."))
    except ImportError as error:
        raise RefusedError(
            f"this model needs transformers and SciPy ({error}); install them with `pip install 'anybatch[hf]'`"
        ) from error


@contextmanager
def quiet() -> Iterator[None]:
    """anybatch reports on the weights itself."""
    logging = library("utils.logging")
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


@contextmanager
def _explained(what: str, remedy: str) -> Iterator[None]:
    try:
        with quiet():
            yield
    # Another person's config or weights can fail in any way.
    except Exception as error:
        if isinstance(error, RefusedError) or out_of_memory(error) is not None:
            raise
        reason = " ".join(str(error).split())
        raise ValueError(f"cannot {what} ({type(error).__name__}: {reason:.300}); {remedy}") from error


def _place(name: str) -> str:
    place = name.removeprefix(PREFIX)
    if place and (folder := Path(place).expanduser()).is_dir():
        return str(folder.resolve())
    if place.count("/") != 1 or place.startswith((".", "/", "~")):
        raise ValueError("there is no such folder; give the folder that has config.json, or a hub name as OWNER/MODEL")
    return place


def _json_in(place: str, name: str) -> Json | None:
    """`None` if the source has no such file."""
    file = Path(place, name)
    if not Path(place).is_absolute():
        hub = importlib.import_module("huggingface_hub")
        with _explained(f"download {name}", "check the name and the connection, or give a copy as hf:FOLDER"):
            try:
                file = Path(hub.hf_hub_download(place, name))
            except hub.errors.RemoteEntryNotFoundError:
                return None
    if not file.is_file():
        return None
    try:
        content = json.loads(read_text(str(file)))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not JSON ({error}); correct it") from None
    if not isinstance(content, dict):
        raise ValueError(f"{file} is not a JSON object; restore the file that transformers wrote")
    return content


def _settings(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Those of its backbone too."""
    for key, value in config.items():
        yield from _settings(value) if isinstance(value, dict) else [(str(key), value)]


def _without_code(config: Mapping[str, Any]) -> Json:
    kept = {key: value for key, value in config.items() if not any(part in str(key) for part in _DROPPED)}
    return {key: _without_code(value) if isinstance(value, dict) else value for key, value in kept.items()}


def kind_of(config: Mapping[str, Any]) -> Kind:
    if not isinstance(name := config.get("model_type"), str) or name not in KINDS:
        raise ValueError(
            f"its `model_type` is {name!r}, and anybatch trains {', '.join(KINDS)}; for another model, subclass "
            "anybatch.Detector"
        )
    if "Segmentation" in str(config.get("architectures")):
        raise ValueError("it is a segmentation model, and anybatch trains only transformers' detectors of boxes")
    if "quantization_config" in config:
        raise ValueError("it is quantised; give the model that it was made from")
    return KINDS[name]


def _config_in(place: str) -> Json:
    if (config := _json_in(place, "config.json")) is None:
        raise ValueError("it has no config.json; give a model that transformers saved with `save_pretrained`")
    return _with_timm_backbone(config)


def _with_timm_backbone(config: Json) -> Json:
    """transformers 4 saved a timm backbone as a name with keywords, which transformers 5 would look for on the hub."""
    match config:
        case {"backbone": str(name), "backbone_kwargs": {"out_indices": _} as own} if config.get("use_timm_backbone"):
            backbone = {"model_type": "timm_backbone", "backbone": name, "out_indices": own["out_indices"]}
            backbone["output_stride"] = own.get("output_stride", 16 if config.get("dilation") else None)
            return config | {"backbone_config": backbone, "backbone": None, "backbone_kwargs": None}
    return config


def _channels(processor: Mapping[str, Any], key: str) -> list[float]:
    match processor.get(key):
        case int() | float() as value:
            return [value] * 3
        case [int() | float(), int() | float(), int() | float()] as values:
            return list(values)
        case None if not processor.get("do_normalize"):
            return [0.5] * 3
    raise ValueError(f"its image processor's `{key}` is {processor.get(key)!r:.60}; give one number, or three")


def parts_of(settings: object) -> tuple[Json, Json]:
    """The settings of the model and of its image processor, from what `read` gave or a recipe stores."""
    match settings:
        case {"model": dict(model), "processor": dict(processor)}:
            own = {"do_normalize": bool(processor.get("do_normalize")), "size": processor.get("size")}
            return model, own | {key: _channels(processor, key) for key in ("image_mean", "image_std")}
    raise ValueError("the recipe's `architecture.config` is damaged; restore the run's own recipe.toml")


def read(name: str) -> tuple[str, Json]:
    """The name with a folder's absolute path, and the settings of the model and of its image processor."""
    library()
    config = _config_in(place := _place(name))
    usual = getattr(library(), f"{kind_of(config).processor}ImageProcessor")
    given = _json_in(place, "preprocessor_config.json") or {}
    # The class's own size is not every model's, so the spec's stands in for it.
    processor = {key: given.get(key, None if key == "size" else getattr(usual, key)) for key in _OF_PROCESSOR}
    if config.get("use_timm_backbone") is False and not config.get("backbone_config"):
        # The backbone's config is in a repository of its own, which the run must not depend on.
        backbone = configuration(config, ["object"]).backbone_config.to_dict()
        config |= {"backbone_config": backbone, "backbone": None, "backbone_kwargs": None}
    return PREFIX + place, {"model": _without_code(config), "processor": processor}


def configuration(config: Mapping[str, Any], classes: Sequence[str]) -> Any:
    kind, config = kind_of(config), _without_code(config)
    labels = {"id2label": dict(enumerate(classes)), "label2id": {name: at for at, name in enumerate(classes)}}
    # With a size of their own, the anchors would suit no other.
    config |= labels | {"dtype": "float32"} | dict.fromkeys(config.keys() & {"anchor_image_size", "torch_dtype"})
    with _explained("read its config.json", "correct it"):
        made = getattr(library(), f"{kind.prefix}Config").from_dict(config)
    for key, value in _settings(made.to_dict()):
        # RF-DETR's self-attention orders its rows by set of queries, and not by image.
        if value and (key.endswith(_UNKEYED) or (key, made.model_type) == ("attention_dropout", "rf_detr")):
            raise ValueError(
                f"`{key}` is {value} in its config.json, and that draw would differ between micro-batches; set it to 0 "
                "in a copy of the model, and give that as hf:FOLDER"
            )
    return made


def has_dropout(configured: Any) -> bool:
    return any("dropout" in key and value for key, value in _settings(configured.to_dict()))


def _model_class(configured: Any) -> Any:
    return getattr(library(), f"{KINDS[configured.model_type].prefix}ForObjectDetection")


def network(configured: Any) -> Any:
    with _explained("build it", "correct its config.json"):
        return _model_class(configured)(configured)


def weights(name: str) -> WeightsFile:
    """Under the installed transformers' names, which differ from those in most files."""
    config = _config_in(place := _place(name))
    with _explained("load its weights", "pass --weights none to start from scratch"):
        labels = config.get("id2label") or {at: str(at) for at in range(config.get("num_labels", 2))}
        configured = configuration(config, classes := [str(labels[key]) for key in sorted(labels, key=int)])
        loaded, report = _model_class(configured).from_pretrained(
            place, config=configured, use_kernels=False, trust_remote_code=False, output_loading_info=True
        )
    tensors = {key: tensor for key, tensor in loaded.state_dict().items() if key not in report["missing_keys"]}
    return WeightsFile(name, False, tensors, classes)
