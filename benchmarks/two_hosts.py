"""Trains on one host and on two, kills the second host in another run and starts it again, and compares the weights.

    sudo python benchmarks/two_hosts.py DATA

The hosts are network namespaces that reach only each other, which takes root and `ip`.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from safetensors.numpy import load_file

RECIPE = "--model ssd-mobilenet --weights none --imgsz 96 --batch 5 --steps 6 --precision fp64 --optimizer sgd"
FLAGS = [*RECIPE.split(), "--eval-every=never", "--checkpoint-every=2step", "--devices=cpu"]
HOSTS = [f"anybatch-{os.getpid()}-{number}" for number in range(2)]
SETTINGS = {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
ADDRESSES = ["192.0.2.1", "192.0.2.2"]


def ip(words: str) -> str:
    return subprocess.run(["ip", *words.split()], check=True, stdout=subprocess.PIPE, text=True).stdout


def kill(host: str) -> None:
    for pid in ip(f"netns pids {host}").split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


@contextlib.contextmanager
def network() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for host in HOSTS:
            ip(f"netns add {host}")
            undo.callback(ip, f"netns delete {host}")
            undo.callback(kill, host)
        ip(f"link add wire netns {HOSTS[0]} type veth peer name wire netns {HOSTS[1]}")
        for host, address in zip(HOSTS, ADDRESSES, strict=True):
            for words in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {host} {words}")
        yield


def start(number: int, data: Path, out: Path) -> subprocess.Popen[bytes]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--max-restarts=3"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES[0]}:29400", f"--rdzv-id={out.name}"]
    torchrun += [f"--local-addr={ADDRESSES[number]}", f"--rdzv-conf=is_host={int(number == 0)}"]
    command = ["ip", "netns", "exec", HOSTS[number], *torchrun, "-m", "anybatch", "train", data, *FLAGS, "--out", out]
    return subprocess.Popen(command, env=os.environ | SETTINGS)


def on_two_hosts(data: Path, out: Path, kills: bool) -> None:
    hosts = [start(number, data, out) for number in range(2)]
    if kills:
        while not (out / "checkpoints" / "step-2").exists() and hosts[0].poll() is None:
            time.sleep(0.02)
        kill(HOSTS[1])
        hosts[1].wait()
        hosts[1] = start(1, data, out)
    if any(host.wait() for host in hosts):
        sys.exit("a host failed")


def distance(run: Path, reference: Path) -> float:
    found, wanted = (load_file(each / "last.safetensors") for each in (run, reference))
    difference = sum(((found[name] - wanted[name]) ** 2).sum() for name in wanted)
    return float(difference / sum((each**2).sum() for each in wanted.values())) ** 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as folder, network():
        one, two, killed = (Path(folder, name) for name in ("one", "two", "killed"))
        subprocess.run([sys.executable, "-m", "anybatch", "train", data, *FLAGS, "--out", one], check=True)
        on_two_hosts(data, two, kills=False)
        on_two_hosts(data, killed, kills=True)
        print(f"two hosts are {distance(two, one):.1e} from one, and a killed run {distance(killed, two):.1e} from two")


if __name__ == "__main__":
    main()
