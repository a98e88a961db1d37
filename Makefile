PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: bytecode demo lowest test test-slow test-windows test-example lint docs providers wheel-check

demo: $(READY)
	$(BIN)/python benchmarks/suite.py models magika
	$(BIN)/autotune tune studies/magika.toml

# Tests start hundreds of processes, and PYTHONDONTWRITEBYTECODE would have each compile the source.
bytecode: $(READY)
	$(BIN)/python -m compileall -q autotune

test: bytecode
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow"

test-slow: bytecode
	$(BIN)/pytest -q -n 2 --dist loadgroup -m slow

# Windows' Python under Wine. With WINDOWS_TESTS=tests/windows it is only the short part.
WINDOWS_TESTS ?= tests
test-windows: .venv-windows/.ready
	bash .ci/wine-python -m pytest -q -n 2 --dist loadfile -m "not slow" $(WINDOWS_TESTS)

.venv-windows/.ready: $(READY) .ci/windows-python tests/windows/host_compiler.py
	bash .ci/windows-python

# The example plugin is installed apart, so that no other test or study sees it.
test-example: $(READY)
	$(BIN)/python -m pip install -q --no-deps --upgrade --target .venv/example examples/diagonal-plugin/
	PYTHONPATH=$(CURDIR)/.venv/example $(BIN)/pytest -q -c pyproject.toml examples/diagonal-plugin/tests

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python docs/knobs.py
	$(BIN)/python docs/thresholds.py

# What the tests of other targets need. OpenVINO's and the GPU's are whole runtimes, so they live apart.
# The runtime's C header is not in its wheel; without micromamba or npm, their tests are skipped.
providers: $(READY)
	$(BIN)/python -m pip install -q 'torch==2.13.0'
	$(BIN)/python -m pip install -q -e '.[export,qnn,webgpu]'
	test -d .venv/node/node_modules || ! command -v npm > /dev/null || \
	    npm install --silent --ignore-scripts --prefix .venv/node onnxruntime-node
	test -x .venv-openvino/bin/python || $(PYTHON) -m venv .venv-openvino
	.venv-openvino/bin/python -m pip install -q 'onnxruntime-openvino>=1.24'
	test -x .venv-gpu/bin/python || $(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/python -m pip install -q onnxruntime-gpu
	test -d .venv/winml || $(BIN)/python -m pip install -q --no-deps --target .venv/winml \
	    --ignore-requires-python 'winml-cli==0.4.0' colorama
	test -d .venv/headers || ! command -v micromamba > /dev/null || \
	    micromamba create -y -q -p $(CURDIR)/.venv/headers -c conda-forge --no-deps 'onnxruntime-cpp>=1.24=*cpu*'

wheel-check: $(READY)
	bash .ci/wheel-check $(BIN)/python

lowest: $(READY)
	bash .ci/lowest $(BIN)/python

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@
