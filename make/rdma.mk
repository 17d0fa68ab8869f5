# Real verbs: on this host's RDMA device if it has one, else on Soft-RoCE in a QEMU guest.

CI_SUITES += test-rdma-core
WITH_RDMA = $(PY) tests/rdma/guest.py

.PHONY: test-rdma test-rdma-core bench-rdma

test-rdma: $(VENV_READY) native ## Test the RDMA transport on real verbs
	$(WITH_RDMA) -m pytest tests/rdma/device -o timeout=900 $(PYTEST_ARGS)

# What fits into CI's time. A block of 1 GiB takes minutes in an emulated guest.
test-rdma-core: $(VENV_READY) native
	$(WITH_RDMA) -m pytest tests/rdma/device -o timeout=900 -k 'not size_limit'

bench-rdma: $(VENV_READY) ## Measure RDMA fetches against a bare pyverbs loop
	$(WITH_RDMA) -m bench.rdma
