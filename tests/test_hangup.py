"""A run whose terminal or pipe goes away, or whose worker dies while it stops."""

import os
import pty
import signal
import subprocess
import sys
import time

import anybatch
import pytest
from test_ranks import SSD, training

ENDLESS = [*SSD, "--imgsz=64", "--steps=99999"]
TWO_WORKERS = "--devices=cpu:0,cpu:1"


def test_a_lost_terminal_saves_a_run_of_several_workers(scenes, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "anybatch", "train", scenes, *ENDLESS, TWO_WORKERS, f"--out={tmp_path}"]
    rows = tmp_path / "metrics.jsonl"
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True) as process:
        try:
            while process.poll() is None and not (rows.exists() and rows.stat().st_size):
                time.sleep(0.05)
            os.close(theirs)
            os.close(ours)
            # A shell passes the hangup on to the job's whole process group.
            os.killpg(process.pid, signal.SIGHUP)
            process.wait(120)
        finally:
            process.kill()
    step = anybatch.load(tmp_path).metrics[-1]["step"]
    assert (process.returncode, os.listdir(tmp_path / "checkpoints")) == (130, [f"step-{step}"])


# Its callback prints, as a model's own code may.
HANGS_UP = """
import os, pty, signal, sys, anybatch
def hang_up(row):
    ours, theirs = pty.openpty()
    os.dup2(theirs, 1), os.dup2(theirs, 2), os.close(ours)
    signal.raise_signal(signal.SIGHUP)
    print(row, flush=True)
def train(out, callback):
    recipe = dict(model="ssd-mobilenet", weights="none", imgsz=64, batch=2, steps=2, eval_every="never")
    return anybatch.train(sys.argv[1], out=f"{sys.argv[2]}/{out}", callbacks=[callback], **recipe)
assert len(train("nohup", lambda row: signal.raise_signal(signal.SIGHUP)).metrics) == 2
signal.signal(signal.SIGHUP, signal.SIG_DFL)
try:
    train("plain", hang_up)
except KeyboardInterrupt:
    sys.exit(7)
"""


def test_a_hangup_saves_one_process_and_nohup_ignores_it(scenes, tmp_path):
    done = subprocess.run(["nohup", sys.executable, "-c", HANGS_UP, scenes, tmp_path], capture_output=True, text=True)
    assert (done.returncode, os.listdir(tmp_path / "plain" / "checkpoints")) == (7, ["step-1"]), done.stderr


def test_a_leader_that_is_killed_before_it_has_saved_is_reported(scenes, tmp_path):
    arguments = ["-m", "anybatch", "train", scenes, *ENDLESS, TWO_WORKERS, f"--out={tmp_path}"]
    with training(arguments, tmp_path, 1) as (process, workers):
        os.kill(workers[0], signal.SIGSTOP)
        process.terminate()
        next(line for line in process.stderr if "stopping after" in line)
        os.kill(workers[0], signal.SIGKILL)
        said = process.stderr.read()
        assert (process.wait(), "worker 0 died" in said, "may not have been saved" in said) == (1, True, True), said


# What Python itself still holds for stdout must not change the status either.
PRINTS_FIRST = """
import sys
from anybatch.__main__ import main
sys.stdout = open(1, "w", buffering=4096, closefd=False)
print("buffered")
sys.exit(main())
"""


@pytest.mark.parametrize("make", [os.pipe, pty.openpty])
def test_output_that_nobody_reads_is_no_failure(make):
    ours, theirs = make()
    os.close(ours)
    with open(theirs, "wb") as gone:
        assert subprocess.run([sys.executable, "-c", PRINTS_FIRST, "models"], stdout=gone, stderr=gone).returncode == 0


def test_a_result_that_a_full_disk_loses_is_a_failure():
    with open("/dev/full", "wb") as full:
        done = subprocess.run([sys.executable, "-m", "anybatch", "models"], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, b"cannot write the result to stdout" in done.stderr) == (1, True)
