.PHONY: bench-eviction bench-full bench-replay bench-pool bench-explain

_traces = $(or $(TRACES),$(error set TRACES to the folder of traces that docs/performance.md lists))

bench-eviction: $(VENV_READY) ## Simulate the eviction policies on TRACES=FOLDER, against their targets
	$(PY) -m bench.eviction $(_traces)

bench-full: $(VENV_READY) native ## Measure what a full cache keeps under bursts and overload (needs root)
	$(call need,fio,fio)
	$(PY) -m bench.full

bench-replay: $(VENV_READY) ## Replay TRACES=FOLDER against a live daemon, and compare the simulator
	$(PY) -m bench.replay $(_traces) --trace coding --at-least 55
	$(PY) -m bench.replay $(_traces) --trace conversation --ram-blocks 9139 --ssd-blocks 0

bench-pool: $(VENV_READY) native ## Replay TRACES=FOLDER on three nodes, for pooled RAM and drain
	$(PY) -m bench.pool $(_traces)

bench-explain: $(VENV_READY) ## Compare the live curve with the simulator on TRACES=FOLDER, and time the records
	$(PY) -m bench.explain cost
	$(PY) -m bench.explain curve $(_traces) --cpu
