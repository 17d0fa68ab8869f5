# SGLang and LMCache, in an environment that borrows torch and most libraries from vLLM's.

ADAPTERS_VENV ?= .venv-adapters
ADAPTERS_READY := $(ADAPTERS_VENV)/.ready
ADAPTERS_PY := env -u PYTHONDONTWRITEBYTECODE $(ADAPTERS_VENV)/bin/python
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

CI_SUITES += test-adapters-reuse

.PHONY: adapters-env test-adapters test-adapters-reuse

adapters-env: $(ADAPTERS_READY) ## Set up .venv-adapters with SGLang, LMCache and this package

$(ADAPTERS_READY): tests/adapters/requirements.txt | vllm-env
	$(call need,/usr/include/openssl/sha.h,libssl-dev)
	$(call need,ip,iproute2)
	$(PY) -m venv --clear $(ADAPTERS_VENV)
	$(ADAPTERS_PY) -m pip install --quiet --disable-pip-version-check --no-compile --no-deps \
		--requirement $<
	echo "import site; site.addsitedir('$$($(VLLM_PY) $(SITE_PACKAGES))')" \
		> "$$($(ADAPTERS_PY) $(SITE_PACKAGES))/vllm-env.pth"
	@touch $@

test-adapters: $(ADAPTERS_READY) ## Test the connectors for SGLang and LMCache
	$(ADAPTERS_PY) -m pytest tests/adapters $(PYTEST_ARGS)

test-adapters-reuse: $(ADAPTERS_READY)
	$(ADAPTERS_PY) -m pytest tests/adapters \
		-k 'come_back_exactly or second_engine or another_server or bench_l2 or is_classified'

test-engines: test-adapters
