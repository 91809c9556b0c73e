"""Peak resident memory, as the kernel reports it for a process of its own."""

import json
import re

from support import MIB, command, real_data, write_scenes


def least_budget(*arguments):
    refused = command("train", *arguments, "--memory", "100MiB")
    assert refused.status == 2, refused.err
    return int(re.search(r"smallest budget that fits is --memory (\d+)MiB", refused.err)[1]) * MIB


def test_the_budget_that_a_refusal_names_is_enough(tmp_path):
    recipe = ["--model", "yolov8n", "--weights", "none", "--imgsz", "640x360", "--batch", 6, "--steps", 2]
    arguments = [real_data("football-yolo"), *recipe, "--out", tmp_path / "run"]
    budget = least_budget(*arguments)
    assert not (tmp_path / "run").exists()
    done = command("train", *arguments, "--memory", f"{budget}B")
    assert done.status == 0, done.err
    assert "AP50" in done.err
    assert 0.85 * budget < done.peak_bytes <= budget

    plan = json.loads(command("plan", *arguments, "--memory", f"{budget}B", "--json").out)
    assert plan["strategy"] == "page"
    assert plan["whole_peak_bytes"] > budget + 300 * MIB
    assert abs(plan["peak_bytes"] / done.peak_bytes - 1) < 0.15


def test_two_thousand_objects_in_an_image_stay_inside_the_budget(tmp_path):
    recipe = ["--backbone", "resnet10t", "--weights", "none", "--imgsz", 448, "--batch", 2, "--steps", 1]
    arguments = [write_scenes(tmp_path / "crowds", objects=2000), *recipe, "--set", "rcnn.roi_regions=32"]
    # One table of overlaps between these objects and the anchors would take 400 MiB, and matching needs several.
    budget = 1700 * MIB
    done = command("train", *arguments, "--memory", f"{budget}B", "--out", tmp_path / "run")
    assert done.status == 0, done.err
    assert done.peak_bytes <= budget
