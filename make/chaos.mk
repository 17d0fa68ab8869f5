# Real processes under kills and churn. `make test` has a short storm.

KILLS ?= 1000
SEED ?= 1
MINUTES ?= 30

.PHONY: chaos bench-churn bench-restart

chaos: $(VENV_READY) native cluster-tools ## Kill daemons, clients and etcd under load, KILLS times
	$(PY) -m tests.chaos.storm --kills $(KILLS) --seed $(SEED)

bench-churn: $(VENV_READY) native ## Watch memory and descriptors for MINUTES of 64 clients' churn
	$(PY) -m bench.churn --minutes $(MINUTES)

bench-restart: $(VENV_READY) native ## Time a 4 GiB warm arena's return after kill -9
	$(PY) -m bench.restart
