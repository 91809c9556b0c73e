PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)

INSTALL := .venv/bin/pip install --quiet --disable-pip-version-check --constraint constraints.txt
CARGO_TEST := cargo test --workspace --exclude anybatch-py --exclude anybatch-fuzz --locked
ENGINE := Cargo.toml Cargo.lock $(shell find crates -type f -not -path '*/tests/*' -not -path '*/examples/*')

.PHONY: setup demo rust-tests test test-gpu lint fuzz benchmarks

setup: .venv/installed

demo: .venv/installed
	.venv/bin/anybatch demo

rust-tests:
	$(CARGO_TEST) --no-run

test: .venv/installed .venv/installed-dev
	$(CARGO_TEST)
	OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses 2 --dist loadfile

# With TEST_PYTHON, an interpreter that already has anybatch, nothing is built or installed.
test-gpu: $(if $(TEST_PYTHON),,.venv/installed .venv/installed-dev)
	ANYBATCH_TEST_GPU=1 $(or $(TEST_PYTHON),.venv/bin/python) -m pytest tests/test_gpu.py
	$(or $(TEST_PYTHON),.venv/bin/python) benchmarks/step_time.py gpu

lint: .venv/installed-dev
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	.venv/bin/ruff format --check
	.venv/bin/ruff check
	.venv/bin/mypy

benchmarks: .venv/installed .venv/installed-dev
	.venv/bin/python benchmarks/all.py

FUZZ_SECONDS ?= 180
fuzz: .venv/installed-dev
	.venv/bin/python fuzz/seed.py
	for target in $$(cargo fuzz list); do \
		cargo fuzz run --sanitizer none --features run $$target -- -max_total_time=$(FUZZ_SECONDS) -timeout=10 || exit; \
	done

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt $(ENGINE) | .venv/bin/pip
	@echo "Installing PyTorch and building the engine, which takes a few minutes the first time"
	$(INSTALL) maturin
	$(INSTALL) --no-build-isolation --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | .venv/installed
	$(INSTALL) --no-build-isolation --editable '.[dev,yolo]'
	touch $@
