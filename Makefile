# Any Python 3 that has venv. It only bootstraps uv, which provides the one in .python-version.
PYTHON ?= python3
UV := build/uv/bin/uv
BIN := .venv/bin
INSTALL := $(UV) pip install --python .venv --compile-bytecode --constraints constraints.txt
# Some hosts set these. The first two slow OpenBLAS, and an installed package has its bytecode.
BENCH := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE -u PYTHONDONTWRITEBYTECODE \
	PYTHONPATH=build/peers $(BIN)/python -m benchmarks
# One thread for each worker, since competing OpenMP thread pools slow each other down.
PARALLEL_PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: install lock demo test test-integration lint lint-protos stubs bench

install: .venv/installed

# From another directory, because pyenv would look for the version in .python-version here.
$(UV):
	cd / && $(PYTHON) -m venv "$(CURDIR)/build/uv"
	build/uv/bin/pip install --quiet uv

.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --clear .venv

.venv/installed: .venv/pyvenv.cfg pyproject.toml constraints.txt | $(UV)
	$(INSTALL) --editable '.[dev]'
	touch $@

# Pins the latest release of every dependency, for all platforms.
lock: | $(UV)
	$(UV) pip compile pyproject.toml --all-extras --universal --upgrade --quiet \
		--no-header --no-annotate --output-file constraints.txt

demo: install
	$(BIN)/skysift demo

test: lint
	$(PARALLEL_PYTEST)

# The tools stay out of .venv. A test whose program is missing is skipped.
TOOLS := PATH="$(CURDIR)/.venv/bin:$(CURDIR)/build/uv/bin:$(CURDIR)/build/tools/bin:$(CURDIR)/build/linters/bin:$$PATH"

build/tools/installed: scripts/integration_tools.sh examples/node/package.json .venv/installed
	$(INSTALL) --editable '.[dask,postgres]'
	$(TOOLS) scripts/integration_tools.sh
	touch $@

test-integration: build/tools/installed build/triton/installed
	$(TOOLS) pytest tests/integration
	$(TOOLS) $(PARALLEL_PYTEST) --postgres tests/selection_service --ignore tests/selection_service/kernels

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/stubs.py --check

# Needs buf on the PATH. The stub check also stages the imported Google protos.
lint-protos: install
	$(BIN)/python scripts/stubs.py --check
	buf lint

stubs: install
	$(BIN)/python scripts/stubs.py

# The peers stay out of .venv, since they would change its versions.
build/peers/installed: .venv/installed
	$(UV) pip install --python .venv --no-deps --upgrade --target build/peers \
		baal==2.1.0 fastcluster lightning-utilities structlog torchmetrics
	touch $@

# nvidia-pytriton needs Python 3.12 or older and numpy 1, so constraints.txt does not apply.
build/triton/installed: examples/triton_requirements.txt | $(UV)
	$(UV) venv --clear --no-project --python 3.12 build/triton
	$(UV) pip install --python build/triton --requirements $<
	touch $@

bench: build/peers/installed build/triton/installed
	$(BENCH).scoring
	SKYSIFT_PRECISION=float32 $(BENCH).scoring
	$(BENCH).scan
	SKYSIFT_PRECISION=float32 $(BENCH).scan
	$(BENCH).detection nwpu --scenes 30
	$(BENCH).detection towns --steps 100
	$(BENCH).regions
	$(BENCH).ward --inputs real noise duplicates blank-tiles line
	$(BENCH).ward --rows 100000 --peers fastcluster --timeout-factor 200
	$(BENCH).ward --inputs noise --rows 100000 --peers fastcluster --timeout-factor 25
	$(BENCH).ward --rows 100000 400000 --peers
	$(BENCH).k_center
	$(BENCH).k_center --labelled 55000
	$(BENCH).serving_path
	$(BENCH).training segment
	$(BENCH).training detect
	$(BENCH).scale
	$(BENCH).commands
	$(BENCH).label_import
	$(BENCH).tile_reading
	$(BENCH).prediction_memory
