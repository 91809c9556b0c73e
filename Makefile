PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)

INSTALL := .venv/bin/pip install --quiet --disable-pip-version-check --constraint constraints.txt
# Cargo.toml says why the tests use the `bench` profile. anybatch-py has no tests, but with it the features are the engine's.
CARGO_TEST := cargo test --profile bench --workspace --exclude anybatch-fuzz --locked
PYTEST := OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses 2 --dist loadfile
ENGINE := Cargo.toml Cargo.lock $(wildcard python/anybatch/models/*/spec.toml) \
	$(shell find crates -type f -not -path '*/tests/*' -not -path '*/examples/*')
# These take under three minutes together, and touch most parts of the Python package.
QUICK_TESTS := structure usage ap cases bands loader masks formats stored_losses stored_detections saved_tensors sync_batch_norm
# Prints the package's dependencies, or with arguments, those of these extras. pip has tomli where Python has no tomllib.
REQUIREMENTS := .venv/bin/python -c 'import sys; \
	toml = __import__("tomllib" if sys.version_info >= (3, 11) else "pip._vendor.tomli", fromlist="loads"); \
	project = toml.loads(open("pyproject.toml").read())["project"]; \
	extras = [each for name in sys.argv[1:] for each in project["optional-dependencies"][name]]; \
	print(*extras or project["dependencies"], sep="\n")'

.PHONY: setup setup-dev demo test test-quick test-gpu lint fuzz benchmarks wheel

# pip leaves a core idle, so the engine is built meanwhile.
setup:
	@$(MAKE) --no-print-directory --jobs 2 .venv/installed-engine .venv/installed-dependencies

setup-dev:
	@$(MAKE) --no-print-directory --jobs 2 .venv/installed-engine .venv/installed-extras

demo: setup
	.venv/bin/anybatch demo

test: setup-dev
	$(CARGO_TEST)
	$(PYTEST)

test-quick: setup-dev
	$(CARGO_TEST) --quiet
	$(PYTEST) $(QUICK_TESTS:%=tests/test_%.py)

# With TEST_PYTHON, an interpreter that already has anybatch, nothing is built or installed.
test-gpu: $(if $(TEST_PYTHON),,setup-dev)
	ANYBATCH_TEST_GPU=1 $(or $(TEST_PYTHON),.venv/bin/python) -m pytest tests/test_gpu.py
	$(or $(TEST_PYTHON),.venv/bin/python) benchmarks/step_time.py gpu

lint: setup-dev
	cargo fmt --all --check
	cargo clippy --profile bench --workspace --all-targets --locked -- -D warnings
	.venv/bin/ruff format --check
	.venv/bin/ruff check
	.venv/bin/mypy

benchmarks: setup-dev
	.venv/bin/python benchmarks/all.py

FUZZ_SECONDS ?= 180
fuzz: setup-dev
	.venv/bin/python fuzz/seed.py
	for target in $$(cargo fuzz list); do \
		cargo fuzz run --sanitizer none --features run $$target -- -max_total_time=$(FUZZ_SECONDS) -timeout=10 || exit; \
	done

# Zig links against the glibc of manylinux_2_28, which PyTorch's wheels need too, whatever glibc this machine has.
wheel: .venv/installed-maturin
	$(INSTALL) auditwheel ziglang
	rm -f target/wheels/*.whl
	.venv/bin/maturin build --release --locked --zig --compatibility manylinux_2_28 --target-dir target/manylinux --out target/wheels
	.venv/bin/auditwheel show target/wheels/*.whl

.venv/installed-maturin: constraints.txt
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	$(INSTALL) maturin
	touch $@

.venv/installed-engine: pyproject.toml $(ENGINE) .venv/installed-maturin
	@echo "Building the engine, which takes several minutes the first time"
	$(INSTALL) --no-deps --no-build-isolation --editable .
	touch $@

.venv/installed-dependencies: pyproject.toml .venv/installed-maturin
	$(REQUIREMENTS) > $@.txt
	$(INSTALL) --requirement $@.txt
	touch $@

.venv/installed-extras: .venv/installed-dependencies
	$(REQUIREMENTS) dev yolo hf > $@.txt
	$(INSTALL) --requirement $@.txt
	touch $@
