"""A small detector of each of transformers' DETR families, with seeded weights, as `save_pretrained` writes it."""

import copy

import torch
import transformers

CLASSES = ["red", "green", "blue"]
_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 32], "depths": [1, 1, 1, 1], "layer_type": "basic"}
_TRANSFORMER = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 3, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
_TRANSFORMER |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "num_queries": 12}
_PADDING = _TRANSFORMER | {"auxiliary_loss": True}
_REAL_TIME = _TRANSFORMER | {"encoder_in_channels": [16, 16, 32], "encoder_hidden_dim": 16, "num_denoising": 10}
_REAL_TIME |= {"decoder_in_channels": [16] * 3}
_REAL_TIME["backbone_config"] = {"model_type": "rt_detr_resnet", "out_indices": [2, 3, 4], **_RESNET}
_DINO = {"model_type": "rf_detr_dinov2", "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
_DINO |= {"patch_size": 8, "num_windows": 2, "image_size": 48, "out_indices": [1, 3]}


def _timm(*levels):
    return {"backbone_config": {"model_type": "timm_backbone", "backbone": "test_resnet", "out_indices": list(levels)}}


# The start of the classes' names, and the config.
HUB_MODELS = {
    "detr": ("Detr", _PADDING | _timm(4)),
    "conditional_detr": ("ConditionalDetr", _PADDING | _timm(4)),
    "deformable_detr": ("DeformableDetr", _PADDING | _timm(2, 3, 4) | {"with_box_refine": True, "d_model": 64}),
    "rt_detr": ("RTDetr", _REAL_TIME),
    "rt_detr_v2": ("RTDetrV2", _REAL_TIME),
    "d_fine": ("DFine", _REAL_TIME | {"max_num_bins": 8, "lqe_hidden_dim": 8}),
    "rf_detr": (
        "RfDetr",
        {"backbone_config": _DINO, "d_model": 32, "decoder_ffn_dim": 32, "num_queries": 12, "group_detr": 3}
        | {"decoder_self_attention_heads": 2, "decoder_cross_attention_heads": 2, "c2f_num_blocks": 1},
    ),
}


def write_hub_model(name, folder, draws=True):
    prefix, settings = HUB_MODELS[name]
    settings = settings | {
        "dropout": 0.1 * draws,
        "attention_dropout": 0.1 * draws * (name != "rf_detr"),
        "id2label": dict(enumerate(CLASSES)),
    }
    if "num_denoising" in settings and not draws:
        settings |= {"label_noise_ratio": 0.0, "box_noise_scale": 0.0}
    torch.manual_seed(0)
    config = getattr(transformers, f"{prefix}Config").from_dict(copy.deepcopy(settings))
    model = getattr(transformers, f"{prefix}ForObjectDetection")(config)
    with torch.no_grad():
        # Many layers start at or near zero, which would hide their terms and give every query the same outputs.
        for key, parameter in model.named_parameters():
            if not key.endswith((".up", ".reg_scale")):
                parameter.add_(
                    torch.randn_like(parameter) * 0.5 / parameter[0].numel() ** 0.5 if parameter.dim() > 1 else 0.1
                )
    model.save_pretrained(folder)
    return folder
