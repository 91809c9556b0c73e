"""Runs in an environment with the TensorFlow Object Detection API: `tensorflow_side.py CONFIG FOLDER`.

Writes a checkpoint of seeded weights, and `outputs.npz` with what the API's own model makes of the scenes.
"""

import importlib.util
import json
import os
import sys
from pathlib import Path
from unittest import mock

os.environ["PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION"] = "python"
# The package holds slim's `nets` inside itself, and imports it from the top level.
sys.path.append(importlib.util.find_spec("object_detection").submodule_search_locations[0])
# Only other models use these.
for missing in ("tensorflow_io", "tensorflow.contrib.image.python.ops", "official", "lvis"):
    sys.modules[missing] = mock.MagicMock()

import numpy as np  # noqa: E402
import tensorflow.compat.v1 as tf  # noqa: E402

tf.disable_v2_behavior()
# NumPy has removed this name, which slim's MobileNet uses when it is imported.
np.int = int
# TensorFlow 2.15 looks for slim's BatchNorm under a name that no release of Keras has.
sys.modules["tf_keras.legacy_tf_layers.normalization"] = importlib.import_module(
    "keras.src.legacy_tf_layers.normalization"
)

from inception_cases import CLASSES, HEIGHT, MASK_CELLS, WIDTH, scenes, uniform, variable  # noqa: E402
from object_detection.builders import model_builder  # noqa: E402
from object_detection.utils import config_util  # noqa: E402

LOSSES = {
    "rpn_cls_loss": "RPNLoss/objectness_loss",
    "rpn_box_loss": "RPNLoss/localization_loss",
    "cls_loss": "BoxClassifierLoss/classification_loss",
    "box_loss": "BoxClassifierLoss/localization_loss",
    "mask_loss": "BoxClassifierLoss/mask_loss",
}
_crop_and_resize = tf.image.crop_and_resize


def crop_inside(image, boxes, *others, **keywords):
    """For a box that ends at the image's edge, rounding decides whether TensorFlow reads the last row or zeros.

    No other arithmetic can repeat that, so such an edge is moved in by four units in the last place.
    """
    return _crop_and_resize(image, tf.minimum(boxes, 1 - 2**-22), *others, **keywords)


def run(config, training, fetch, checkpoint=None):
    pixels, boxes, classes, masks = zip(*scenes(), strict=True)
    with tf.Graph().as_default(), tf.Session() as session:
        model = model_builder.build(config, is_training=training)
        images, shapes = model.preprocess(tf.constant(np.float32(pixels)))
        model.provide_groundtruth(
            [tf.constant(own[:, [1, 0, 3, 2]]) for own in boxes],
            [tf.one_hot(own, len(CLASSES)) for own in classes],
            [tf.constant(np.float32(own)) for own in masks],
        )
        wanted = fetch(model, model.predict(images, shapes), shapes)
        weights = tf.global_variables()
        session.run([own.initializer for own in weights], {own.initializer.inputs[1]: seeded(own) for own in weights})
        if checkpoint:
            tf.train.Saver().save(session, str(checkpoint), write_meta_graph=False)
        return session.run(wanted)


def seeded(weight):
    return variable(weight.op.name, weight.shape.as_list())


def detections(model, predicted, shapes):
    found = model.postprocess(predicted, shapes)
    outputs = {name: found[f"detection_{name}"] for name in ("scores", "classes")}
    outputs["boxes"] = tf.gather(found["detection_boxes"], [1, 0, 3, 2], axis=2) * [WIDTH, HEIGHT, WIDTH, HEIGHT]
    if (masks := found.get("detection_masks")) is not None:
        # The API puts a mask into an image with the same operation.
        side = int(masks.shape[2])
        cells, flat = 4 * (side - 1), tf.reshape(masks, [-1, side, side, 1])
        centres = tf.tile([[0.5 / cells] * 2 + [1 - 0.5 / cells] * 2], [tf.shape(flat)[0], 1])
        grids = _crop_and_resize(flat, centres, tf.range(tf.shape(flat)[0]), [cells, cells])
        outputs["masks"] = tf.reshape(grids, [masks.shape[0], -1, cells, cells])[:, :, MASK_CELLS, MASK_CELLS]
    layout = {own.op.name: own.shape.as_list() for own in tf.global_variables()}
    return outputs | {"counts": found["num_detections"], "layout": tf.constant(json.dumps(layout))}


def losses(model, predicted, shapes):
    """Each variable's gradient is given by its norm, and by its product with a seeded tensor."""
    terms = model.loss(predicted, shapes)
    weights = sorted(tf.trainable_variables(), key=lambda own: own.op.name)
    pairs = zip(weights, tf.gradients(tf.add_n(list(terms.values())), weights), strict=True)
    gradients = [
        [tf.norm(each), tf.reduce_sum(each * uniform(f"{own.op.name}/gradient", own.shape.as_list()))]
        for own, each in ((own, tf.cast(each, tf.float64)) for own, each in pairs)
    ]
    named = {ours: terms[f"Loss/{theirs}"] for ours, theirs in LOSSES.items() if f"Loss/{theirs}" in terms}
    return named | {"gradients": tf.stack(gradients)}


def main(config_path, folder):
    config = config_util.get_configs_from_pipeline_file(config_path)["model"]
    # Without shuffling, the samplers take the first candidates.
    with (
        mock.patch.object(tf, "random_shuffle", tf.identity),
        mock.patch.object(tf.image, "crop_and_resize", crop_inside),
    ):
        outputs = run(config, False, detections, folder / "model.ckpt") | run(config, True, losses)
    np.savez_compressed(folder / "outputs.npz", **outputs)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
