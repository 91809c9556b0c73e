"""Other tools' habits get an answer that says what to write."""

import anybatch
import numpy as np
import pytest
from support import command


@pytest.mark.parametrize(
    ("words", "tip"),
    [
        (["data=data.yaml", "model=yolov8n.pt"], "anybatch compat yolo train"),
        (["data.yaml", "--resume", "runs/first"], "anybatch train runs/first --resume"),
    ],
)
def test_commands(words, tip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "first").mkdir(parents=True)
    (tmp_path / "runs" / "first" / "metrics.jsonl").touch()
    assert tip in command("train", *words).err


def test_programs(tmp_path):
    with pytest.raises(anybatch.RefusedError, match="did you mean `epochs`"):
        anybatch.train(tmp_path, epoch=3)
    with pytest.raises(TypeError, match=r"callbacks=\[function\]"):
        anybatch.train(tmp_path, callbacks=print)
    with pytest.raises(anybatch.RefusedError, match="give a path, a PIL image, or a uint8 array"):
        anybatch.Run(tmp_path).predict(np.zeros((8, 8, 3), np.float32))


def test_a_file_of_a_run_leads_to_its_folder(tmp_path):
    for name in ("recipe.toml", "metrics.jsonl", "best.safetensors"):
        (tmp_path / name).touch()
    assert f"give its folder, {tmp_path}\n" in command("export", tmp_path / "best.safetensors", "--format=onnx").err
