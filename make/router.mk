# vllm-router, in an environment of its own, in front of real engines.

ROUTER_VENV ?= .venv-router
ROUTER_READY := $(ROUTER_VENV)/.ready

.PHONY: router-env test-router

router-env: $(ROUTER_READY) ## Set up .venv-router with vllm-router

$(ROUTER_READY): make/router.mk | $(VENV_READY)
	$(PY) -m venv --clear $(ROUTER_VENV)
	$(ROUTER_VENV)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
		vllm-router==0.1.17
	@touch $@

test-router: $(VLLM_READY) $(ROUTER_READY) ## Test KV events and hand-offs behind vllm-router
	VLLM_ROUTER=$(ROUTER_VENV)/bin/vllm-router $(VLLM_PY) -m pytest tests/router $(PYTEST_ARGS)

test-engines: test-router
