.PHONY: bench-tenants

bench-tenants: $(VENV_READY) ## Measure what a quiet tenant keeps beside a flood
	$(PY) -m bench.tenants
