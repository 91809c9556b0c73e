"""The source's layout: no import circles, and no model named outside its own folder."""

import ast
import graphlib
import inspect
import json
import re
from collections import defaultdict

import anybatch
import pytest
from support import ROOT, command

PACKAGE = ROOT / "python" / "anybatch"
# YOLO by itself is a format of labels.
MODEL_NAMES = re.compile(r"yolo(v?\d|[ -]model)|(?<![a-z])ssd|r-?cnn|tdan|mobilenet|resnet|retina|inception", re.I)


def assert_no_circle(imports):
    """`imports` has pairs of module paths. At every depth, the entries of one folder must have an order."""
    siblings = defaultdict(set)
    for source, target in imports:
        shared = next((at for at, pair in enumerate(zip(source, target, strict=False)) if pair[0] != pair[1]), None)
        if shared is not None:
            siblings[source[: shared + 1]].add(target[: shared + 1])
    assert siblings
    list(graphlib.TopologicalSorter(siblings).static_order())


def python_imports():
    for file in PACKAGE.rglob("*.py"):
        source = file.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(
            ast.parse(re.sub(r"if TYPE_CHECKING:\n(    .*\n)+", "if 0:\n    pass\n", file.read_text()))
        ):
            if isinstance(node, ast.ImportFrom) and node.level:
                module = (*source[: len(source) - node.level], *filter(None, (node.module or "").split(".")))
                for name in node.names:
                    if PACKAGE.joinpath(*module).is_dir():
                        inner = PACKAGE.joinpath(*module, name.name)
                        is_module = inner.is_dir() or any(inner.parent.glob(f"{name.name}.py*"))
                        yield source, (*module, name.name if is_module else "__init__")
                    else:
                        yield source, module


def test_python_has_no_import_circle():
    assert_no_circle(python_imports())
    with pytest.raises(graphlib.CycleError):
        assert_no_circle([*python_imports(), (("weights", "files"), ("training", "task"))])


def without_tests(file):
    return "" if file.stem == "tests" else file.read_text().partition("#[cfg(test)]\nmod tests {")[0]


def rust_imports():
    """Between a crate's folders. Its single files are one group, since Rust's modules may refer to each other."""
    for source in ROOT.glob("crates/*/src"):
        folders = {each.name for each in source.iterdir() if each.is_dir()}
        for file in source.glob("*/**/*.rs"):
            own = file.relative_to(source).parts[0]
            for paths in re.findall(r"crate::(\{[^;]*\}|\w+)", re.sub(r"//.*", "", without_tests(file))):
                yield from (((source, own), (source, other)) for other in folders & set(re.findall(r"\w+", paths)))


def test_rust_has_no_import_circle():
    assert_no_circle(rust_imports())


def lines_that_name_a_model(text):
    return [line.strip() for line in text.splitlines() if MODEL_NAMES.search(line)]


def test_rust_names_models_only_in_help_the_demo_and_the_list_of_specs():
    found = []
    for file in ROOT.glob("crates/*/src/**/*.rs"):
        if "compat" in str(file.relative_to(ROOT)) or file.stem == "demo":
            continue
        text = without_tests(file)
        if "use clap::" in text:
            text = re.sub(r'///.*|after_help = "[^"]*"', "", text)
        found += lines_that_name_a_model(text)
    assert [line.partition(":")[0] for line in found] == ["const FAMILIES"], found


def test_python_names_models_only_in_their_families():
    families = {spec.parent for spec in PACKAGE.glob("models/*/spec.toml")}
    files = [file for file in PACKAGE.rglob("*.py") if file.parent not in families]
    assert [line for file in files for line in lines_that_name_a_model(file.read_text())] == []


def test_every_flag_of_train_is_a_typed_keyword():
    flags = set(re.findall(r"--([a-z][a-z-]+)", command("train", "--help").out)) - {"help"}
    keywords = inspect.signature(anybatch.train).parameters
    assert {flag.replace("-", "_") for flag in flags} == keywords.keys() - {"data", "callbacks", "unknown"}
    assert all(each.annotation is not each.empty for each in keywords.values())


def test_models_lists_every_family_without_pytorch():
    specs = json.loads(anybatch._engine.call(["models", "--json"]))
    assert {spec["entry"].split(".")[2].partition(":")[0] for spec in specs} | {"custom"} == {
        spec.parent.name for spec in PACKAGE.glob("models/*/spec.toml")
    }
    table = command("models")
    assert re.search(r"ssd-mobilenet +detection .*pretrained \(Pascal VOC\)", table.out)
    assert table.peak_bytes < 100 << 20
