ATHERIS_VERSION := 3.0.0
ATHERIS_READY := $(VENV)/.atheris-$(ATHERIS_VERSION)
FUZZ_SECONDS ?= 600
FUZZERS ?=

.PHONY: fuzz test-fuzzers

$(ATHERIS_READY): | $(VENV_READY)
	$(PY) -m pip install --quiet --disable-pip-version-check atheris==$(ATHERIS_VERSION)
	@touch $@

fuzz: $(ATHERIS_READY) ## Fuzz every parser, or FUZZERS, for FUZZ_SECONDS each
	$(PY) -m fuzz --seconds $(FUZZ_SECONDS) $(FUZZERS)

test-fuzzers: $(ATHERIS_READY) ## Check that each fuzzer finds a planted bug
	$(PY) -m fuzz.planted
