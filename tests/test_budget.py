"""Peak resident memory, as the kernel reports it for a process of its own."""

import json
import os
import re
import subprocess

import pytest
from support import MIB, command, python, real_data, write_scenes

# As in a build with mimalloc: libc10 still imports posix_memalign, and takes no tensor from it.
OWN_ALLOCATOR = """
#include <stdlib.h>
void *_ZN3c109alloc_cpuEm(size_t bytes) { return bytes ? aligned_alloc(64, (bytes + 63) / 64 * 64) : NULL; }
void _ZN3c108free_cpuEPv(void *block) { free(block); }
"""
NO_POOL = "anybatch's CPU allocator"


@pytest.fixture
def own_allocator(tmp_path, monkeypatch):
    library = tmp_path / "allocator.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=OWN_ALLOCATOR, text=True, check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    # Measurements that were taken with the pool do not hold without it.
    monkeypatch.setenv("XDG_CACHE_HOME", f"{os.environ['XDG_CACHE_HOME']}/own-allocator")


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
    assert NO_POOL not in done.err
    assert 0.85 * budget < done.peak_bytes <= budget

    plan = json.loads(command("plan", *arguments, "--memory", f"{budget}B", "--json").out)
    assert plan["strategy"] == "page"
    assert plan["whole_peak_bytes"] > budget + 300 * MIB
    assert abs(plan["peak_bytes"] / done.peak_bytes - 1) < 0.15


def test_measuring_a_model_of_large_weights_takes_no_more_than_its_step(scenes, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "detr"}')
    recipe = [f"--model=hf:{tmp_path}", "--weights=none", "--imgsz=64", "--batch=2", "--steps=1", "--strategy=whole"]
    done = command("train", scenes, *recipe, "--eval-every=never", "--out", tmp_path / "run")
    forecast = float(re.search(r"peak ([\d.]+) GiB", done.err)[1]) * 1024 * MIB
    # The gradients alone are 160 MiB.
    assert json.loads((tmp_path / "run" / "metrics.jsonl").read_text())["peak_bytes"] < forecast + 90 * MIB


def test_without_the_pool_a_run_keeps_its_budget_and_warns(own_allocator, scenes, tmp_path):
    recipe = ["--model", "yolov8n", "--weights", "none", "--imgsz", "384x384", "--batch", 4, "--steps", 2]
    arguments = [scenes, *recipe, "--out", tmp_path / "run"]
    budget = least_budget(*arguments)
    # At exit, the destructors of PyTorch's libraries read in more of their code than this small step has room for.
    without_teardown = "import os, sys, anybatch; os._exit(anybatch._engine.main(sys.argv[1:]))"
    done = python("-c", without_teardown, "train", *arguments, "--memory", f"{budget}B")
    assert done.status == 0, done.err
    assert done.err.count(f"warning: {NO_POOL} is bypassed") == 1
    assert json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[0])["strategy"] != "whole"
    assert done.peak_bytes <= budget


@pytest.mark.parametrize(("allocator", "warnings"), [("", 1), ("system", 0)])
def test_a_process_is_warned_once_unless_it_chose_the_system_allocator(
    own_allocator, scenes, monkeypatch, allocator, warnings
):
    monkeypatch.setenv("ANYBATCH_ALLOCATOR", allocator)
    twice = "import sys, anybatch; sys.exit(anybatch._engine.main(sys.argv[1:]) or anybatch._engine.main(sys.argv[1:]))"
    done = python("-c", twice, "plan", scenes, "--model=ssd-mobilenet", "--weights=none", "--imgsz=96")
    assert (done.status, done.err.count(NO_POOL)) == (0, warnings), done.err


def test_two_thousand_objects_in_an_image_stay_inside_the_budget(tmp_path):
    recipe = ["--backbone", "resnet10t", "--weights", "none", "--imgsz", 448, "--batch", 2, "--steps", 1]
    arguments = [write_scenes(tmp_path / "crowds", objects=2000), *recipe, "--set", "rcnn.roi_regions=32"]
    # One table of overlaps between these objects and the anchors would take 400 MiB, and matching needs several.
    budget = 1700 * MIB
    done = command("train", *arguments, "--memory", f"{budget}B", "--out", tmp_path / "run")
    assert done.status == 0, done.err
    assert done.peak_bytes <= budget
