import os
import shutil
import signal

import pytest
from support import ROOT, write_scenes

# The user's cache stays untouched. A temporary folder will not do, since it may be a tmpfs, which cannot take pages.
CACHE = ROOT / "target" / f"test-cache-{os.getpid()}"
os.environ.update(XDG_CACHE_HOME=str(CACHE), YOLO_CONFIG_DIR=str(CACHE), YOLO_OFFLINE="true")
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
# With a folder for a mirror, no test reaches a publisher, whatever weights it asks for.
os.environ["ANYBATCH_MIRROR"] = str(CACHE / "empty-mirror")
if os.environ.get("ANYBATCH_TEST_GPU", "cpu") == "cpu":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
# A shell starts a background job with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _cache():
    CACHE.mkdir(parents=True, exist_ok=True)
    yield
    shutil.rmtree(CACHE)


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"))
