SEEDS ?= 1000
FIRST_SEED ?= 0
JOBS ?= $(shell nproc)

.PHONY: soak

soak: $(VENV_READY) ## Simulate SEEDS seeds from FIRST_SEED in JOBS processes, or REPLAY one
	$(PY) -m tests.simulation \
		$(if $(REPLAY),--replay $(REPLAY),--first $(FIRST_SEED) --seeds $(SEEDS) --jobs $(JOBS))
