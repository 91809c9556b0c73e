"""Configs, weights and images that both anybatch and TensorFlow get. It imports neither."""

import math
import zlib

import numpy as np

CLASSES = ["red", "green", "blue"]
# At the four strides of 2, the height is odd, odd, even and even, and the width is even, odd, odd and even.
WIDTH, HEIGHT = 238, 189
# Of a mask's grid of cell centres, which has four cells between two of the head's, these rows and columns are compared.
MASK_CELLS = slice(2, None, 13)

_CONV = """op: CONV regularizer { l2_regularizer { weight: 0 } }
      initializer { truncated_normal_initializer { stddev: 0.01 } }"""
_FC = """op: FC regularizer { l2_regularizer { weight: 0 } }
      initializer { variance_scaling_initializer { factor: 1 uniform: true mode: FAN_AVG } }"""
# The values of the API's mask_rcnn_inception_v2_coco.config, with `identity_resizer` and a batch of 12.
SAMPLE = f"""
model {{ faster_rcnn {{
  num_classes: {len(CLASSES)}
  number_of_stages: 3
  image_resizer {{ identity_resizer {{}} }}
  feature_extractor {{ type: 'faster_rcnn_inception_v2' first_stage_features_stride: 16 }}
  first_stage_anchor_generator {{ grid_anchor_generator {{
    scales: [0.25, 0.5, 1.0, 2.0] aspect_ratios: [0.5, 1.0, 2.0] height_stride: 16 width_stride: 16
  }} }}
  first_stage_box_predictor_conv_hyperparams {{ {_CONV} }}
  first_stage_nms_score_threshold: 0.0 first_stage_nms_iou_threshold: 0.7 first_stage_max_proposals: 300
  first_stage_localization_loss_weight: 2.0 first_stage_objectness_loss_weight: 1.0
  initial_crop_size: 14 maxpool_kernel_size: 2 maxpool_stride: 2
  second_stage_box_predictor {{ mask_rcnn_box_predictor {{
    use_dropout: false dropout_keep_probability: 1.0
    predict_instance_masks: true mask_height: 15 mask_width: 15
    mask_prediction_conv_depth: 0 mask_prediction_num_conv_layers: 2
    fc_hyperparams {{ {_FC} }}
    conv_hyperparams {{ {_CONV} }}
  }} }}
  second_stage_post_processing {{
    batch_non_max_suppression {{
      score_threshold: 0.0 iou_threshold: 0.6 max_detections_per_class: 100 max_total_detections: 300
    }}
    score_converter: SOFTMAX
  }}
  second_stage_localization_loss_weight: 2.0 second_stage_classification_loss_weight: 1.0
  second_stage_mask_prediction_loss_weight: 4.0
}} }}
train_config {{
  batch_size: 12 num_steps: 200000 gradient_clipping_by_norm: 10.0
  optimizer {{
    momentum_optimizer {{
      learning_rate {{ manual_step_learning_rate {{
        initial_learning_rate: 0.0002
        schedule {{ step: 900000 learning_rate: .00002 }} schedule {{ step: 1200000 learning_rate: .000002 }}
      }} }}
      momentum_optimizer_value: 0.9
    }}
    use_moving_average: false
  }}
  fine_tune_checkpoint: "model.ckpt" from_detection_checkpoint: true
  data_augmentation_options {{ random_horizontal_flip {{}} }}
}}
train_input_reader {{
  tf_record_input_reader {{ input_path: "records/train.record-?????-of-00010" }}
  label_map_path: "records/labels.pbtxt" load_instance_masks: true mask_type: PNG_MASKS
}}
"""


def edited(*pairs):
    config = SAMPLE
    for old, new in pairs:
        assert old in config
        config = config.replace(old, new)
    return config


CONFIGS = {
    "sample": SAMPLE,
    "options": edited(
        ("[0.25, 0.5, 1.0, 2.0]", "[0.8, 1.1] height: 80 width: 80 height_offset: 8 width_offset: 8"),
        ("[0.5, 1.0, 2.0]", "[0.7, 1.6]"),
        ("max_proposals: 300", "max_proposals: 120 clip_anchors_to_image: true first_stage_box_predictor_depth: 48"),
        ("first_stage_nms_iou_threshold: 0.7", "first_stage_nms_iou_threshold: 0.5 first_stage_minibatch_size: 20"),
        ("objectness_loss_weight: 1.0", "objectness_loss_weight: 3 first_stage_positive_balance_fraction: 0.1"),
        ("classification_loss_weight: 1.0", "classification_loss_weight: 0.5 second_stage_batch_size: 12"),
        ("size: 14 maxpool_kernel_size: 2 maxpool_stride: 2", "size: 8 maxpool_kernel_size: 3 maxpool_stride: 1"),
        ("mask_height: 15 mask_width: 15", "mask_height: 9 mask_width: 9 masks_are_class_agnostic: true"),
        ("depth: 0 mask_prediction_num_conv_layers: 2", "depth: 8 mask_prediction_num_conv_layers: 3"),
        ("use_dropout: false", "share_box_across_classes: true"),
        ("0.0 iou_threshold: 0.6 max_detections_per_class: 100", "0.1 iou_threshold: 0.4 max_detections_per_class: 7"),
        ("max_total_detections: 300", "max_total_detections: 12"),
    ),
    "boxes-with-live-norms": edited(
        ("number_of_stages: 3", ""),
        ("predict_instance_masks: true", ""),
        ("features_stride: 16", "features_stride: 16 batch_norm_trainable: true"),
        ("max_proposals: 300", "max_proposals: 30 second_stage_batch_size: 16"),
    ),
}


def uniform(name, shape):
    """From -1 to 1, and the same on every machine."""
    return np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32) * 2 - 1


def variable(name, shape):
    """Likely values, in TensorFlow's layout. The predictors' are small enough that boxes stay near their anchors."""
    values = uniform(name, shape)
    if len(shape) == 1:
        return 1 + values / 4 if name.endswith(("gamma", "variance")) else values / 8
    inputs = math.prod(shape[:2] if "depthwise" in name else shape[:-1])
    return values * np.float32(math.sqrt((1 if "Predictor" in name else 6) / inputs))


def scenes():
    """Three images of ellipses on noise, of which the last has none: pixels, boxes, classes and masks."""
    chance, (rows, columns) = np.random.default_rng(0), np.mgrid[:HEIGHT, :WIDTH] + 0.5
    for count in (6, 3, 0):
        pixels = chance.integers(0, 120, (HEIGHT, WIDTH, 3), np.uint8)
        sides = chance.uniform(40, 120, (count, 2))
        starts = chance.random((count, 2)) * ([WIDTH, HEIGHT] - sides)
        classes, masks = np.arange(count) % len(CLASSES), np.zeros((count, HEIGHT, WIDTH), np.uint8)
        for mask, label, (x, y), (a, b) in zip(masks, classes, starts + sides / 2, sides / 2, strict=True):
            mask[((columns - x) / a) ** 2 + ((rows - y) / b) ** 2 < 1] = 1
            pixels[mask == 1, label] = 230
        yield pixels, np.float32(np.hstack([starts, starts + sides]) / [WIDTH, HEIGHT, WIDTH, HEIGHT]), classes, masks
