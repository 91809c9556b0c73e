"""Checkpoints that TensorFlow wrote, read without it. `stored/write_tensorflow.py` has their values."""

import math
import shutil

import anybatch
import pytest
import torch
from anybatch import RefusedError
from anybatch._engine import TensorFlowCheckpoint
from anybatch.weights.files import read
from own_models import Grid
from safetensors.torch import load_file
from support import ROOT, real_data

STORED = ROOT / "tests" / "stored" / "tensorflow"
TYPES = "float16 bfloat16 float32 float64 complex64 complex128 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool"


def counting(*shape):
    return torch.arange(math.prod(shape), dtype=torch.float32).view(shape)


def assert_same(found, wanted):
    def described(tensors):
        return {name: (tensor.dtype, tensor.shape, tensor.tolist()) for name, tensor in tensors.items()}

    assert described(found) == described(wanted)


@pytest.mark.parametrize("packing", [None, "tar", "gztar"])
def test_numeric_tensors_keep_their_names_types_and_layout(tmp_path, packing):
    path = shutil.make_archive(tmp_path / "zoo", packing, STORED, "./plain") if packing else str(STORED / "plain")
    file = read(path)
    assert (file.path, file.is_safetensors, file.classes) == (path, False, None)
    wanted = {f"types/{name}": counting(2, 3).to(getattr(torch, name)) for name in TYPES.split()}
    wanted |= {"layer/weights": counting(3, 2, 4, 5) / 4, "empty": torch.zeros(0, 3), "global_step": torch.tensor(1234)}
    assert_same(file.tensors, wanted)


def test_several_data_files_and_tensorflow_2s_objects():
    assert_same(read(str(STORED / "sharded/model.ckpt")).tensors, {"a": counting(2, 2), "b": counting(2, 2) + 10})
    assert_same(read(str(STORED / "objects/ckpt-1")).tensors, {"kernel/.ATTRIBUTES/VARIABLE_VALUE": counting(2, 3)})


def test_a_published_index_is_listed_without_its_data():
    index = real_data("tf-checkpoint-index") / "model.ckpt.index"
    entries = TensorFlowCheckpoint.open(index).entries
    assert len(entries) == 357
    assert {("Conv/weights", "float32", (3, 3, 576, 512)), ("global_step", "int64", ())} < {
        (name, kind, tuple(shape)) for name, kind, shape in entries
    }
    assert sum(math.prod(shape) * getattr(torch, kind).itemsize for _, kind, shape in entries) == 53_348_500
    with pytest.raises(RefusedError, match=r"model\.ckpt\.data-00000-of-00001: it is missing"):
        read(str(index))


class Ported(Grid):
    """Takes its head's bias from TensorFlow's `a`."""

    def adapt_weights(self, file):
        if file.is_safetensors:
            return file
        bias = file.tensors["a"].flatten()[: len(self.head.bias)]
        return file._replace(tensors=self.state_dict() | {"head.bias": bias})


def test_a_run_records_one_checkpoint_and_resumes_without_it(scenes, tmp_path, monkeypatch):
    folder = shutil.copytree(STORED / "sharded", tmp_path / "zoo")
    monkeypatch.chdir(tmp_path)
    start = anybatch.train(scenes, model=Ported, weights="zoo", steps=0, out="start")
    assert f'weights = "{folder.resolve()}/model.ckpt"' in (start.path / "recipe.toml").read_text()
    assert load_file(start.last)["head.bias"][:2].tolist() == [0, 1]

    keys = {"model": Ported, "weights": "zoo/model.ckpt.index", "eval_every": "never"}
    anybatch.train(scenes, steps=1, out="run", **keys)
    (folder / "model.ckpt.data-00001-of-00002").unlink()
    with pytest.raises(RefusedError, match="00001-of-00002: it is missing"):
        anybatch.train(scenes, steps=1, out="refused", **keys)
    assert not (tmp_path / "refused").exists()
    anybatch.train(scenes, steps=2, out="run", resume=True, **keys)
    shutil.rmtree(folder)
    assert anybatch.train(scenes, steps=3, out="run", resume=True, **keys).metrics[-1]["step"] == 3
    assert anybatch.train(scenes, steps=4, out="run", resume=True, **keys | {"weights": "zoo"}).metrics[-1]["step"] == 4


@pytest.mark.parametrize(
    ("weights", "cause"), [("", "no TensorFlow checkpoint"), ("v1/model.ckpt", "V1 format"), ("frozen", "graph")]
)
def test_training_refuses_what_is_no_checkpoint(scenes, tmp_path, weights, cause):
    with pytest.raises(RefusedError, match=cause):
        anybatch.train(scenes, model=Grid, weights=STORED / weights, steps=0, out=tmp_path / "run")
