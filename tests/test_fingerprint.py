"""The key of cached measurements changes with the code that was measured."""

import os
import runpy
import shutil

from anybatch import _fingerprint
from support import python


def test_it_follows_the_sources_the_engine_and_each_library(tmp_path, monkeypatch):
    (models := tmp_path / "anybatch" / "models").mkdir(parents=True)
    module, engine = shutil.copy(_fingerprint.__file__, models.parent), models.parent / "_engine.abi3.so"
    monkeypatch.syspath_prepend(tmp_path)
    seen = []

    def is_new():
        seen.append(runpy.run_path(module)["software_fingerprint"]())
        return seen[-1] not in seen[:-1]

    assert (is_new(), is_new()) == (True, False)
    for source in ("width = 1", "width = 2"):
        (models / "net.py").write_text(source)
        assert is_new()
    engine.write_bytes(b"engine")
    for built in (1, 2):
        os.utime(engine, (built, built))
        assert is_new()
    for library in ("torch", "torchvision", "timm", "ultralytics"):
        (record := tmp_path / f"{library}-99.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: {library}\nVersion: 99\n")
        os.utime(tmp_path, (len(seen), len(seen)))
        assert is_new(), library
    (models / "net.pyc").write_bytes(b"compiled")
    (models / ".#net.py").symlink_to("nowhere")
    assert not is_new()


def test_it_imports_no_library():
    script = "import sys, anybatch._fingerprint as own; own.software_fingerprint(); sys.exit('torch' in sys.modules)"
    assert python("-c", script).status == 0
