"""`anybatch compat` as a command. The compat crate's tests cover each tool's settings."""

import shlex

import anybatch
from support import command


def test_the_printed_command_is_the_one_that_runs(scenes, tmp_path):
    theirs = [f"data={scenes / 'data.yaml'}", "model=yolov8n.yaml", "epochs=1", "imgsz=[64,96]", "batch=4", "nbs=4"]
    theirs += ["cache=False", "device=0", "patience=7", "--", "--devices", "cpu", "--out", tmp_path]
    printed = command("compat", "yolo", "--print", "train", *theirs)
    assert (printed.status, list(tmp_path.iterdir())) == (0, []), printed.err
    words = shlex.split(printed.out)
    assert words[:3] == ["anybatch", "train", str(scenes / "data.yaml")]
    assert "--imgsz 96x64" in printed.out
    run = anybatch.load(anybatch._engine.call(["compat", "yolo", "train", *map(str, theirs)]))
    assert "patience = 7" in (run.path / "recipe.toml").read_text()
    # A resume is refused if any key differs.
    assert anybatch._engine.call([*words[1:], "--resume"]) == str(tmp_path)


def test_a_setting_that_cannot_be_followed_is_refused_by_name():
    done = command("compat", "train_ssd", "--net=vgg16-ssd", "--data=voc", "--gpu-devices", "0", "1")
    assert (done.status, done.out) == (2, "")
    assert "vgg16-ssd" in done.err
