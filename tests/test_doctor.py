"""The doctor passes, and fails for each way in which a strategy is broken on purpose."""

import json
import os

import anybatch
import pytest
from support import command

# The checks run in a child process, which imports this as `sitecustomize`.
FAULTS = """
import sys

if sys.argv[1:] == ["cpu"]:
    import anybatch, torch
    from anybatch.step.strategies import offload, rebuild, recompute
    from anybatch.step.step import Step

    # Rebuilt activations are 5% too large, except on the few images with which `Step` checks itself.
    too_large = lambda *_: lambda x: torch.nn.functional.silu(x) * (1.05 if len(x) > 4 else 1)
    rebuild.RULES["SiluBackward0"] = rebuild.RULES["SiluBackward0"]._replace(function_of=too_large)

    # A block's second run moves the running statistics.
    recompute._SecondRun.__enter__ = recompute._SecondRun.__exit__ = lambda *_: None

    # Saved tensors are copied to the file and counted as moved, but never freed.
    offload.Offloaded.evict = lambda self: None

    def call(self, images, call=Step.__call__):
        if not self._model.training and len(images) > 2:
            raise OSError("broken on purpose")
        return call(self, images)

    Step.__call__ = call
"""


def test_every_strategy_passes():
    done = command("doctor", "--precision", "fp64", "fp16", "--json")
    report = json.loads(done.out)
    checks = {check["name"]: check for check in report["checks"]}
    assert {name: check["error"] for name, check in checks.items() if not check["ok"]} == {}
    assert (done.status, report["ok"], report["device"][:3]) == (0, True, "cpu")
    for precision in ("fp64", "fp16"):
        for strategy in ("rebuild", "recompute", "offload", "page", "split frozen-bn"):
            assert checks[f"{precision} {strategy}"]["memory_ratio"] < 0.8
        assert checks[f"{precision} page"]["written_bytes"] > 0
    assert checks["fp64 page"]["gradient_error"] < 1e-9 < checks["fp16 page"]["gradient_limit"] < 5e-3


def test_broken_strategies_fail_in_the_coarsest_precision(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    done = command("doctor", "--precision=bf16", "--strategy=rebuild,recompute,offload,split")
    assert done.status == 1, done.out + done.err
    reasons = dict(line.split(": ", 1) for line in done.out.splitlines() if line.startswith("bf16") and ": " in line)
    assert reasons["bf16 rebuild"].startswith("the gradient error is")
    assert reasons["bf16 recompute"].startswith("the statistics error is")
    assert "the plain step's memory" in reasons["bf16 offload"]
    assert reasons["bf16 split frozen-bn"] == "OSError: broken on purpose"
    assert done.out.endswith("4 of 6 checks failed\n")
    assert f"anybatch {anybatch.__version__}, python" in done.out


def test_the_checks_after_a_crash_still_run(tmp_path, monkeypatch):
    crash = """
import os, signal, sys

if sys.argv[1:] == ["cpu"]:
    import anybatch
    from anybatch.step.strategies import offload

    offload.Offloader.add = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
"""
    (tmp_path / "sitecustomize.py").write_text(crash)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    done = command("doctor", "--precision=fp32", "--strategy=offload,split", "--json")
    checks = json.loads(done.out)["checks"]
    assert (done.status, [check["ok"] for check in checks]) == (1, [True, False, True, True])
    assert "SIGKILL" in checks[1]["error"]


def test_several_devices_are_refused():
    with pytest.raises(anybatch.RefusedError, match="one device at a time"):
        anybatch._engine.call(["doctor", "--devices", "cpu:0", "cpu:1"])
