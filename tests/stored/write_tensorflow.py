"""Has TensorFlow 2.15 write the checkpoints in `tensorflow/`: python tests/stored/write_tensorflow.py"""

import os
import shutil
from pathlib import Path

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
TYPES = "float16 bfloat16 float32 float64 complex64 complex128 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool"


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def save(prefix, build, step=None, **options):
    Path(prefix).parent.mkdir()
    with tf.Graph().as_default(), v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
        build()
        session.run(v1.global_variables_initializer())
        v1.train.Saver(**options).save(session, prefix, step, write_meta_graph=False, write_state=step is not None)


def plain():
    for name in TYPES.split():
        v1.Variable(tf.cast(counting(2, 3), name), name=f"types/{name}")
    v1.Variable(counting(3, 2, 4, 5) / 4, name="layer/weights")
    v1.Variable(np.zeros((0, 3), np.float32), name="empty")
    v1.Variable(["left", "out"], name="words")
    v1.Variable(np.int64(1234), name="global_step")


def sharded():
    for device, name in enumerate("ab"):
        with tf.device(f"/cpu:{device}"):
            v1.Variable(counting(2, 2) + 10 * device, name=name)


def partitioned():
    v1.get_variable("whole", [2], initializer=v1.ones_initializer())
    v1.get_variable("cut", [4, 2], initializer=v1.ones_initializer(), partitioner=v1.fixed_size_partitioner(2))


def class_biases(count, *slots):
    for end in ("", *slots):
        v1.Variable(counting(count + 1), name=f"SecondStageBoxPredictor/ClassPredictor/biases{end}")


def main():
    folder = Path(__file__).parent / "tensorflow"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.chdir(folder)
    save("plain/model.ckpt", plain, 1234, save_relative_paths=True)
    save("sharded/model.ckpt", sharded, sharded=True)
    save("partitioned/model.ckpt", partitioned)
    save("v1/model.ckpt", sharded, write_version=v1.train.SaverDef.V1)
    save("classes-3/model.ckpt", lambda: class_biases(3))
    save("classes-90/model.ckpt", lambda: class_biases(90))
    save("classes-90-with-slots/model.ckpt", lambda: class_biases(90, "/Momentum"))
    tf.train.Checkpoint(kernel=tf.Variable(counting(2, 3))).write("objects/ckpt-1")
    with tf.Graph().as_default() as graph:
        v1.placeholder(tf.float32, name="image") + 1
    tf.io.write_graph(graph, "frozen", "frozen_inference_graph.pb", as_text=False)
    # TensorFlow's clock would change the file each time.
    state = Path("plain/checkpoint")
    state.write_text("".join(line for line in state.read_text().splitlines(True) if "timestamp" not in line))


if __name__ == "__main__":
    main()
