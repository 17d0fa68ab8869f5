# A large RAM tier.

.PHONY: bench-fill

bench-fill: $(VENV_READY) ## Measure how filling the RAM tier scales with the cores
	$(PY) -m bench.fill
