"""`anybatch run`: the script keeps all that is its own, and gains a budget."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import anybatch
import pytest
from support import MIB, command, python
from unchanged import SCRIPTS, TORCHRUN, assert_same_training, plan_lines

RUN = [sys.executable, "-m", "anybatch", "run"]
DESCRIBE = """
import json, os, sys
print(json.dumps({"argv": sys.argv, "name": __name__, "path": sys.path, "cwd": os.getcwd(), "in": sys.stdin.read()}))
print("to stderr", file=sys.stderr)
sys.exit(7)
"""
ARGUMENTS = ["--help", "--memory", "lots", "-m", "--", "", "two words", "-V", "--strategy=page", os.fsdecode(b"\xff")]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def write(path, text="", mode=0o644):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    Path(path).chmod(mode)


def outcome(*words):
    done = subprocess.run(words, input="typed", capture_output=True, text=True, timeout=120)
    return done.returncode, done.stdout, done.stderr


def prepend(monkeypatch, variable, folder):
    monkeypatch.setenv(variable, str(Path(folder).resolve()), prepend=os.pathsep)


@pytest.mark.parametrize("target", [["tools/describe.py"], ["-m", "tools.describe"]])
def test_a_script_or_module_cannot_tell(target):
    write("tools/describe.py", DESCRIBE)
    found = outcome(*RUN, "--memory=1GiB", *target, *ARGUMENTS)
    assert found == outcome(sys.executable, *target, *ARGUMENTS)
    assert (found[0], json.loads(found[1])["argv"][1:], json.loads(found[1])["in"]) == (7, ARGUMENTS, "typed")


@pytest.mark.parametrize("name", ["describe", "bin/describe"])
def test_a_command_cannot_tell(monkeypatch, name):
    write("bin/describe", f"#!{sys.executable}{DESCRIBE}", 0o755)
    # As in a checkout of the tool, a folder has the command's name.
    write("describe/__main__.py")
    prepend(monkeypatch, "PATH", "bin")
    found = outcome(*RUN, name, *ARGUMENTS)
    assert (found[0], found) == (7, outcome(name, *ARGUMENTS))


def test_a_console_script_is_found_in_an_environment_that_is_not_activated(monkeypatch):
    if Path(sysconfig.get_path("scripts")) != Path(sys.executable).parent:
        pytest.skip("console scripts are not beside this interpreter")
    monkeypatch.setenv("PATH", "")
    assert outcome(*RUN, "pytest", "--version") == (0, f"pytest {pytest.__version__}\n", "")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("handles", [False, True])
def test_signals_reach_the_script(number, handles):
    handler = f"signal.signal({int(number)}, lambda *_: sys.exit(9))" * handles
    write("wait.py", f"import os, signal, sys, time\n{handler}\nprint(os.getpid(), flush=True)\ntime.sleep(60)")
    with subprocess.Popen([*RUN, "wait.py"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(number)
        assert process.wait(30) == (9 if handles else -number)
        assert ("KeyboardInterrupt" in process.stderr.read()) == (number == signal.SIGINT and not handles)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.py"], "there is no script absent.py"),
        (["absent"], "for a module, write -m absent"),
        (["tools/absent"], "there is no file tools/absent"),
        (["train.sh"], "write ./train.sh"),
        (["./notes"], "neither a .py file nor executable"),
        (["./orphan"], "cannot start ./orphan"),
        (["--memory=lots", "train.py"], "`lots` is not a memory size"),
        (["--strategy=page", "train.py"], "invalid value 'page'"),
        (["--page-dir=notes/pages", "train.py"], "cannot page to notes/pages"),
        (["--memroy=1GiB", "train.py"], "--memory"),
        (["-m"], "SCRIPT | -m MODULE | COMMAND"),
    ],
)
def test_what_cannot_start_is_refused(words, message):
    write("train.py", "print('started')")
    write("train.sh", "#!/bin/sh\necho started", 0o755)
    write("orphan", f"#!{Path.cwd()}/no-interpreter", 0o755)
    write("notes")
    status, out, err = outcome(*RUN, *words)
    assert (status, out, message in err) == (2, "", True), err


def test_a_program_is_not_replaced():
    with pytest.raises(anybatch.RefusedError, match=r"anybatch\.wrap"):
        anybatch._engine.call(["run", "false"])


def test_pytorch_is_left_for_the_script_to_import(monkeypatch):
    write("lazy.py", "import importlib.util; assert importlib.util.find_spec('torch')")
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    status, _, err = outcome(*RUN, "lazy.py")
    imported = {line.split("|")[-1].strip() for line in err.splitlines()}
    assert (status, "anybatch._engine" in imported, "torch" in imported) == (0, True, False)


@pytest.mark.parametrize("ending", ["", "raise ValueError('broken')", "import absent"])
def test_a_hidden_sitecustomize_still_runs(monkeypatch, ending):
    write("site/sitecustomize.py", f"import sys\nprint('customised')\nsys.path.append('added')\n{ending}")
    write("look.py", "import sys; print(sys.modules.get('sitecustomize'), sys.path)")
    prepend(monkeypatch, "PYTHONPATH", "site")
    (status, out, err), plain = outcome(*RUN, "look.py"), outcome(sys.executable, "look.py")
    # The `anybatch` command is a Python program too, and runs it first.
    assert (status, out.count("customised") > 0, "added" in out) == (0, True, True)
    assert (out.splitlines()[-1], set(err.splitlines())) == (plain[1].splitlines()[-1], set(plain[2].splitlines()))


@pytest.fixture
def _stand_ins():
    """A script in `app` imports these for PyTorch and anybatch."""
    write("app/torch/__init__.py", "from . import nn\nFINISHED = True")
    write("app/torch/nn.py")
    write("app/anybatch/__init__.py")
    write("app/anybatch/step.py", "import torch\nFINISHED = True")
    write("app/anybatch/wrapping/__init__.py", "from torch import FINISHED\nfrom ..step import FINISHED")
    write("app/anybatch/wrapping/everywhere.py", "def wrap_every_model(**settings): print(*settings.items())")


@pytest.mark.usefixtures("_stand_ins")
@pytest.mark.parametrize(
    "imports",
    [
        "import torch",
        "from torch.nn import *",
        "import importlib.util; importlib.util.find_spec('torch'); import torch",
        "import anybatch.step",
        "import anybatch.wrapping.everywhere",
    ],
)
def test_models_are_wrapped_once_pytorch_is_imported(imports):
    write("app/train.py", f"print('before')\n{imports}\nprint('after')\nimport torch, anybatch.step")
    settings = "('memory', None) ('host_memory', None) ('page_dir', None) ('strategy', 'auto')"
    assert outcome(*RUN, "app/train.py") == (0, f"before\n{settings}\nafter\n", "")


@pytest.mark.usefixtures("_stand_ins")
def test_the_settings_reach_a_python_that_the_script_starts():
    write("app/train.py", "import torch")
    write("launch.sh", f"#!/bin/sh\ncd app && '{sys.executable}' train.py", 0o755)
    pages = Path(os.environ["XDG_CACHE_HOME"], "pages")
    flags = ["--memory=1.5GiB", "--host-memory=2MB", f"--page-dir={os.path.relpath(pages)}", "--strategy=offload"]
    status, out, _ = outcome(*RUN, *flags, "./launch.sh")
    folder = str(Path.cwd() / os.path.relpath(pages))
    settings = {"memory": f"{1536 * MIB}B", "host_memory": "2000000B", "page_dir": folder, "strategy": "offload"}
    assert (status, out.strip()) == (0, " ".join(map(str, settings.items())))
    assert outcome(*RUN, *flags, *RUN, "./launch.sh") == outcome(*RUN, "./launch.sh")


@pytest.mark.usefixtures("_stand_ins")
@pytest.mark.parametrize("comes_first", [True, False])
def test_the_settings_reach_the_ranks_of_torchrun(comes_first):
    """test_run_trainers.py has ranks that really train."""
    write("app/train.py", "import os, sys; sys.stdout = open(os.environ['RANK'], 'w'); import torch; print(sys.argv)")
    run = ["-m", "anybatch", "run", "--strategy=rebuild"]
    status, _, err = outcome(sys.executable, *(TORCHRUN + run if comes_first else run + TORCHRUN), "app/train.py", "-x")
    assert (status, plan_lines(err)) == (0, []), err
    for rank in "01":
        assert Path(rank).read_text().endswith("('strategy', 'rebuild')\n['app/train.py', '-x']\n")


def test_a_python_without_anybatch_says_so_and_goes_on():
    venv.create("bare", symlinks=True)
    write("app/torch.py")
    write("app/train.py", "import torch; print('trained')")
    # The tests' own PYTHONPATH may hold anybatch.
    write("launch.sh", '#!/bin/sh\nPYTHONPATH="${PYTHONPATH%%:*}" bare/bin/python app/train.py', 0o755)
    status, out, err = outcome(*RUN, "./launch.sh")
    assert (status, out, len(err.splitlines())) == (0, "trained\n", 1)
    assert "bare/bin/python cannot import anybatch (No module named 'anybatch')" in err


def test_a_script_that_exceeds_a_budget_alone_keeps_it(tmp_path):
    plain, wrapped = tmp_path / "plain", tmp_path / "wrapped"
    plain.mkdir()
    wrapped.mkdir()
    alone = python(SCRIPTS / "plain_loop.py", plain, 256, 10)
    assert alone.status == 0, alone.err
    # The activations take 320 MiB.
    budget = int(alone.out) + 280 * MIB
    done = command("run", f"--memory={budget}B", SCRIPTS / "plain_loop.py", wrapped, 256, 10)
    assert done.status == 0, done.err
    assert done.peak_bytes <= budget < alone.peak_bytes
    assert [line.startswith("anybatch: Sequential, ") for line in done.err.splitlines()] == [True], done.err
    assert "where the plain step needs" in done.err
    assert_same_training(wrapped, plain)
    # The model was pickled whole, with every attribute and hook of every module.
    pickles = [zipfile.ZipFile(each / "checkpoint.pt").read("checkpoint/data.pkl") for each in (wrapped, plain)]
    assert pickles[0] == pickles[1]


WORKERS = """
from anybatch import wrap
import torch
from torch import nn

class Witness(nn.Linear):
    def forward(self, x):
        try:
            with torch.autograd.graph.disable_saved_tensors_hooks("hooked"):
                self.is_hooked = False
        except RuntimeError:
            self.is_hooked = True
        return super().forward(x).relu()

def is_hooked(model):
    model(torch.rand(512, 256)).sum().backward()
    return model.is_hooked

class Adversarial(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return is_hooked(Witness(256, 256))

if __name__ == "__main__":
    model = Witness(256, 256)
    for method in ("fork", "spawn"):
        for hooked in torch.utils.data.DataLoader(Adversarial(), num_workers=1, multiprocessing_context=method):
            print(method, hooked.item(), is_hooked(model))
"""


def test_data_loading_workers_are_not_affected():
    write("workers.py", WORKERS)
    status, out, err = outcome(*RUN, "--strategy=offload", "workers.py")
    assert (status, out.splitlines()) == (0, ["fork False True"] * 2 + ["spawn False True"] * 2), err
    assert len(plan_lines(err)) == 1


AT_EXIT = """
import atexit

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096

atexit.register(lambda: print(at_end - resident()))
import torch

torch.nn.Conv2d(1, 64, 1)(torch.rand(8, 1, 256, 256)).sum().backward()
at_end = resident()
"""


def test_free_blocks_are_returned_before_the_libraries_unload():
    write("train.py", AT_EXIT)
    done = command("run", "--memory=4GiB", "train.py")
    assert int(done.out) > 100 * MIB, done.err
