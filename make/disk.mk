.PHONY: bench-ssd bench-ssd-loop bench-drives bench-startup test-eviction

bench-ssd: $(VENV_READY) ## Measure batched SSD reads and spills against fio
	$(call need,fio,fio)
	$(PY) -m bench.ssd_rates

bench-ssd-loop: $(VENV_READY) ## Measure the event loop's CPU time for each block of the SSD
	$(PY) -m bench.ssd_loop

bench-drives: $(VENV_READY) ## Measure two throttled drives against one (needs root)
	$(PY) -m bench.ssd_drives

bench-startup: $(VENV_READY) ## Measure start-up and the event loop with a million files (4 GB)
	$(PY) -m bench.startup

test-eviction: $(VENV_READY) ## Run the eviction state machine for minutes instead of seconds
	KVCACHED_MACHINE_EXAMPLES=1000 $(PY) -m pytest --timeout 0 tests/disk/test_machine.py -k invariants
