# Real engines, each in an environment of its own beside $(VENV).

TORCH_VENV ?= .venv-torch
VLLM_VENV ?= .venv-vllm
OLDER_VLLM := 0.35.0
OLDER_VLLM_VENV := .venv-vllm-older
TORCH_READY := $(TORCH_VENV)/.ready
VLLM_READY := $(VLLM_VENV)/.ready
OLDER_VLLM_READY := $(OLDER_VLLM_VENV)/.ready
# Without bytecode on disk, each import of torch and vLLM takes several times as long.
TORCH_PY := env -u PYTHONDONTWRITEBYTECODE $(TORCH_VENV)/bin/python
VLLM_PY := env -u PYTHONDONTWRITEBYTECODE $(VLLM_VENV)/bin/python

TEST_SUITES += test-transformers
CI_SUITES += test-vllm-core

.PHONY: torch-env vllm-env demo test-transformers test-engines bench-vllm
.PHONY: test-vllm test-vllm-older test-vllm-core bench-packing

torch-env: $(TORCH_READY) ## Set up .venv-torch with torch, transformers and this package
vllm-env: $(VLLM_READY) ## Set up .venv-vllm with vLLM for a CPU and this package

$(TORCH_VENV)/.engine: scripts/engine_env.py | $(VENV_READY)
	$(PY) scripts/engine_env.py torch $(TORCH_VENV)
	@touch $@

$(VLLM_VENV)/.engine: scripts/engine_env.py | $(VENV_READY)
	$(call need,g++,g++)
	$(PY) scripts/engine_env.py vllm $(VLLM_VENV)
	@touch $@

$(OLDER_VLLM_VENV)/.engine: scripts/engine_env.py | $(VENV_READY)
	$(call need,g++,g++)
	$(PY) scripts/engine_env.py vllm $(OLDER_VLLM_VENV) --release $(OLDER_VLLM)
	@touch $@

# An editable install finds the extension that `make native` builds into the source tree.
$(TORCH_READY) $(VLLM_READY) $(OLDER_VLLM_READY): %/.ready: %/.engine pyproject.toml
	KVCACHED_NATIVE=0 $*/bin/python -m pip install --quiet --no-warn-conflicts \
		--editable '.[testing]' pytest pytest-timeout pytest-trio grpcio
	@touch $@

demo: $(TORCH_READY) ## Show a real model reusing its KV from RAM and from SSD
	@$(TORCH_PY) -m demo.one_node

test-transformers: $(TORCH_READY) ## Test the connectors' shared code and the transformers connector
	$(TORCH_PY) -m pytest tests/connectors

test-engines: test-vllm test-vllm-older ## Test the connectors against the real engines

test-vllm: $(VLLM_READY) ## Test the connector in the newest vLLM
	$(VLLM_PY) -m pytest tests/engines $(PYTEST_ARGS)

test-vllm-older: $(OLDER_VLLM_READY) ## Test the connector in the vLLM before the newest
	env -u PYTHONDONTWRITEBYTECODE $(OLDER_VLLM_VENV)/bin/python -m pytest tests/engines $(PYTEST_ARGS)

# What fits into CI's time.
test-vllm-core: $(VLLM_READY)
	$(VLLM_PY) -m pytest $(patsubst %,tests/engines/test_vllm_%.py,reuse known requests sharing differential)

bench-vllm: $(VLLM_READY) native ## Measure vLLM with the connector against its targets
	$(VLLM_PY) -m bench.vllm

bench-packing: $(TORCH_READY) native ## Measure lossless packing on the KV of four small models
	$(TORCH_PY) -m bench.packing $(SECTIONS)
