"""Training in a real Jupyter kernel."""

import os

import anybatch
from jupyter_client.manager import start_new_kernel

CELL = """
import anybatch
rows = []
def follow(row):
    rows.append(row)
    print("heard", row["step"], flush=True)
    if row["step"] == {last}:
        raise anybatch.StopTraining
anybatch.train({data!r}, out={out!r}, model="ssd-mobilenet", weights="none", imgsz=64, batch=4, steps=99999,
               eval_every="never", resume=True, devices={devices!r}, callbacks=[follow])
"""


def test_progress_interrupts_callbacks_and_several_devices(scenes, tmp_path):
    manager, client = start_new_kernel(env=os.environ | {"IPYTHONDIR": str(tmp_path / "ipython")})
    said, out = [], tmp_path / "run"

    def execute(devices, last):
        def listen(message):
            said.append(message["content"].get("text", ""))
            if last is None and "heard" in said[-1] and "heard" not in "".join(said[:-1]):
                manager.interrupt_kernel()

        said.clear()
        cell = CELL.format(data=str(scenes), out=str(out), devices=devices, last=last)
        return client.execute_interactive(cell, output_hook=listen, timeout=240, stop_on_error=False)["content"]

    try:
        assert execute("cpu:0,cpu:1", None).get("ename") == "KeyboardInterrupt", said
        step = anybatch.load(out).metrics[-1]["step"]
        assert all(text in "".join(said) for text in ("worker   1", "step 1/99999", f"a checkpoint after step {step}"))
        assert execute("cpu", step + 2)["status"] == "ok", said
        assert f"resumed after step {step}" in "".join(said)
        assert [row["step"] for row in anybatch.load(out).metrics] == list(range(1, step + 3))
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
