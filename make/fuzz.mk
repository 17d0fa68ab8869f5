ATHERIS_VERSION := 3.0.0
FUZZ_SECONDS ?= 600
FUZZERS ?=

.PHONY: fuzz

$(VENV)/.atheris-$(ATHERIS_VERSION): | $(VENV_READY)
	$(PY) -m pip install --quiet --disable-pip-version-check atheris==$(ATHERIS_VERSION)
	@touch $@

fuzz: $(VENV)/.atheris-$(ATHERIS_VERSION) ## Fuzz every parser, or FUZZERS, for FUZZ_SECONDS each
	$(PY) -m fuzz --seconds $(FUZZ_SECONDS) $(FUZZERS)
