.PHONY: bench-ssd bench-startup test-eviction

bench-ssd: $(VENV_READY) ## Measure batched SSD reads and spills against fio
	$(call need,fio,fio)
	$(PY) -m bench.ssd_rates

bench-startup: $(VENV_READY) ## Measure start-up and the event loop with a million files (8 GB)
	$(PY) -m bench.startup

test-eviction: $(VENV_READY) ## Run the eviction state machine for minutes instead of seconds
	KVCACHED_MACHINE_EXAMPLES=1000 $(PY) -m pytest --timeout 0 tests/disk/test_machine.py -k invariants
