"""The commands that are given for a moved dataset and for damaged weights work as they are printed."""

import shlex
import shutil
import subprocess

import anybatch
import pytest

RECIPE = {"model": "ssd-mobilenet", "weights": "none", "imgsz": 64, "batch": 2, "steps": 2, "eval_every": "never"}


def remedy(*arguments):
    with pytest.raises(anybatch.RefusedError) as refusal:
        anybatch._engine.call(list(map(str, arguments)))
    return shlex.split(str(refusal.value).splitlines()[-1])


def test_a_moved_run_evaluates_its_held_out_images_and_resumes(scenes, tmp_path, capfd):
    data = shutil.copytree(scenes, tmp_path / "old" / "data", ignore=shutil.ignore_patterns("val"))
    (data / "data.yaml").write_text("train: images/train\nnames: [red, green]\n")
    anybatch.train(data / "data.yaml", out=tmp_path / "old" / "runs" / "first", **RECIPE)
    new = (tmp_path / "old").rename(tmp_path / "new place")
    run = new / "runs" / "first"

    words = remedy("eval", run)
    assert words == ["anybatch", "eval", str(run), str(new / "data" / "data.yaml")]
    capfd.readouterr()
    anybatch._engine.call(words[1:])
    assert "1 image of val" in capfd.readouterr().err

    shutil.copytree(new / "data", run.parent / "data")
    assert remedy("train", run, "--resume")[2] == "DATA", "two datasets have its name"
    shutil.rmtree(run.parent / "data")
    anybatch._engine.call([*remedy("train", run, "--resume")[1:], "--steps=3", "--eval-every=never"])
    assert "resumed after step 2" in capfd.readouterr().err
    assert [row["step"] for row in anybatch.train(run, resume=True, eval_every="never").metrics] == [1, 2, 3]


def test_damaged_last_weights_come_back_from_the_checkpoint(scenes, tmp_path):
    run = anybatch.train(scenes, out=tmp_path, **RECIPE)
    scores = anybatch._engine.call(["eval", str(tmp_path)])
    run.last.write_bytes(run.last.read_bytes()[:-1])
    words = remedy("eval", tmp_path)
    assert words[0] == "cp"
    subprocess.run(words, check=True)
    assert anybatch._engine.call(["eval", str(tmp_path)]) == scores
