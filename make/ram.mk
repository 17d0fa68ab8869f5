# A large RAM tier.

.PHONY: bench-fill bench-put test-numa

test-numa: $(VENV_READY) ## Test NUMA and hugetlbfs in a QEMU guest with two nodes
	GUEST_NUMA=1 $(PY) tests/rdma/guest.py -m tests.numa.machine

bench-fill: $(VENV_READY) ## Measure how filling the RAM tier scales with the cores
	$(PY) -m bench.fill

bench-put: $(VENV_READY) native ## Measure one small put beside Valkey (needs root)
	$(call need,ip,iproute2)
	unshare --net sh -c 'ip link set lo up && exec $(PY) -m bench.single_put "$$0"' \
		"$$(scripts/need-conda valkey-server valkey-server=9.1.0)"
