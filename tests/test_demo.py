"""The demo's comparison at its real size, and its run up to the first step."""

import re

from support import MIB, python

DEMO_THAT_STOPS = """
import sys, anybatch
from anybatch.callbacks import Callbacks

def stop(row):
    raise anybatch.StopTraining

print(anybatch._engine.call(["demo", "--out", sys.argv[1]], Callbacks([stop])))
"""


def size_after(words, text):
    number, unit = re.search(rf"{words} ([\d.]+) ([MG])iB", text).groups()
    return float(number) * MIB * (1024 if unit == "G" else 1)


def test_the_plain_step_fails_where_ours_runs_and_the_report_comes_last(tmp_path):
    done = python("-c", DEMO_THAT_STOPS, tmp_path / "run")
    assert (done.status, done.out) == (0, f"{tmp_path / 'run'}\n"), done.err
    assert "fails in that budget: can't allocate memory" in done.err
    assert size_after("runs in", done.err) <= size_after("budget  ", done.err) < size_after("plain    needs", done.err)
    assert int(re.search(r"(\d+)% of the plain step's", done.err)[1]) <= 33
    assert float(re.search(r"the relative difference is (\S+)", done.err)[1]) <= 1e-3
    report = tmp_path / "run" / "report.html"
    assert str(report) in done.err.splitlines()[-1]
    assert report.exists()
