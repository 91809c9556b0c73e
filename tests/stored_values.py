"""The files in `stored`, and the recipes that runs write. `stored/README.md` says how to write the former anew."""

import json
import math
import os
import sys
import zlib

import numpy as np
from support import ROOT

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

STORED = ROOT / "tests" / "stored"
IS_STORING = os.environ.get("ANYBATCH_TEST_STORE") == "1"

# A recipe may be written with either name of these keys, and either word for these weights.
_RELEASED_KEYS = {
    "loss.neg_pos_ratio": "loss.negatives_a_positive",
    "rcnn.rpn_positive_fraction": "rcnn.rpn_positive_share",
    "rcnn.roi_positive_fraction": "rcnn.roi_positive_share",
}
_RELEASED_WEIGHTS = {"pretrained": "coco"}


def stored(file, case):
    return json.loads((STORED / file).read_text())[case]


def store(file, case, rows):
    """Replaces one case's list, with a row a line so that a diff shows what moved."""
    path = STORED / file
    cases = (json.loads(path.read_text()) if path.exists() else {}) | {case: rows}
    lines = {name: ",\n".join(f"    {json.dumps(row)}" for row in own) for name, own in sorted(cases.items())}
    path.write_text("{\n" + ",\n".join(f'  "{name}": [\n{text}\n  ]' for name, text in lines.items()) + "\n}\n")


def seeded(name, shape):
    """Likely values for a network's tensor. They come from uniform draws, which are the same on every machine."""
    if name.endswith("num_batches_tracked"):
        return np.zeros(shape, np.int64)
    values = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32) * 2 - 1
    if len(shape) > 1:
        return values * math.sqrt(6 / math.prod(shape[1:]))
    return 1 + values / 4 if name.endswith(("weight", "running_var")) else values / 8


def losses_of(run):
    """Each step's rate, loss and terms."""
    steps = [row for row in run.metrics if "loss" in row]
    return [{name: value for name, value in row.items() if name == "lr" or name.endswith("loss")} for row in steps]


def read_toml(path):
    return tomllib.loads(path.read_text())


def dotted(table):
    keys = {}
    for name, value in table.items():
        keys |= {f"{name}.{key}": each for key, each in value.items()} if isinstance(value, dict) else {name: value}
    return keys


def recipe_in(path):
    """By dotted key, in the first release's words."""
    keys = {_RELEASED_KEYS.get(key, key): value for key, value in dotted(read_toml(path)).items()}
    return keys | {"weights": _RELEASED_WEIGHTS.get(keys["weights"], keys["weights"])}
