PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# setuptools prints a long notice about every editable install.
INSTALL := $(BIN)/python -W 'ignore:Editable installation' -m pip install --quiet --constraint constraints.txt --editable
# xdist would run the files with the fewest tests last, and the soak is one of them.
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder
# The GPU targets use an environment that already has a CUDA build of torch, if one is named.
GPU_PYTHON ?= $(BIN)/python
GPU_INSTALLED := $(if $(filter $(BIN)/python,$(GPU_PYTHON)),$(INSTALLED))

.PHONY: install demo test test-full gpu-test gpu-check gpu-families lint format

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(INSTALL) '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py out/demo

test: $(INSTALLED)
	$(PYTEST) -m 'not full'

# Only these tests need Ray, which is large.
$(VENV)/.ray: $(INSTALLED)
	$(INSTALL) '.[dev,ray]'
	touch $@

test-full: $(VENV)/.ray
	$(PYTEST)

gpu-test: $(GPU_INSTALLED)
	$(GPU_PYTHON) -m pytest -q tests/gpu

gpu-check: $(GPU_INSTALLED)
	$(GPU_PYTHON) -m benchmarks.gpu_check

gpu-families: $(GPU_INSTALLED)
	$(GPU_PYTHON) -m benchmarks.gpu_check --only families --minutes 90 --output out/$@

# Each part also runs alone, such as `make bench-overhead`. They need a quiet machine, so do not pass -j.
BENCH_PARTS := bench-families bench-qwen bench-qwen-40 bench-klein bench-compiled bench-traffic bench-poisson \
	bench-overhead bench-scheduling bench-batch-change bench-matmul bench-parallel bench-quality bench-uploads \
	bench-overtaking bench-rollouts
BENCH := $(BIN)/python -m calotype bench --device cpu
.PHONY: bench gpu-bench $(BENCH_PARTS)

bench: $(BENCH_PARTS)

# `make bench-families FAMILIES="flux1 wan"` runs only those.
bench-families: $(INSTALLED)
	$(BIN)/python -m benchmarks.families $(if $(FAMILIES),--only $(FAMILIES)) --output out/$@

bench-qwen: $(INSTALLED)
	$(BENCH) bench:qwen-image-2.1 --workload single --output out/$@

bench-qwen-40: $(INSTALLED)
	$(BENCH) bench:qwen-image-2.1 --workload single --size 512 --steps 40 --output out/$@

bench-traffic: $(INSTALLED)
	$(BENCH) bench:qwen-image-2.1 --workload small overtake edits --output out/$@

bench-poisson: $(INSTALLED)
	$(BENCH) bench:qwen-image-2.1 --workload poisson --requests 100 --output out/$@

bench-klein: $(INSTALLED)
	$(BENCH) bench:flux2-klein-kv --workload single --steps 4 --output out/$@

bench-compiled: $(INSTALLED)
	$(BENCH) bench:qwen-image-2.1 --workload single --repeats 9 --compile --peer compiled --output out/$@

bench-overhead bench-scheduling bench-matmul bench-parallel bench-quality bench-uploads \
		bench-overtaking bench-rollouts: bench-%: $(INSTALLED)
	$(BIN)/python -m benchmarks.$*

bench-batch-change: $(INSTALLED)
	$(BIN)/python -m benchmarks.batch_change

gpu-bench: $(GPU_INSTALLED)
	$(GPU_PYTHON) -m benchmarks.attention
	$(GPU_PYTHON) -m calotype bench random:qwen-image-2.1 --device cuda \
		--workload single --size 1024 --steps 40 --repeats 3 --fp8 --peer diffusers compiled --output out/$@

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(INSTALLED)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
