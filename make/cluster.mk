# Several nodes: a real etcd for their tests, the demo, and the directory's simulation.

TEST_DEPS += cluster-tools

.PHONY: cluster-tools cluster-demo bench-cluster

cluster-tools:
	$(call need,etcd,etcd-server)
	$(call need,etcdctl,etcd-client)
	$(call need,openssl,openssl)
	$(call need,ip,iproute2)

cluster-demo: torch-env native cluster-tools ## Show one node answering from the KV that another made
	@$(TORCH_PY) -m demo.cluster

bench-cluster: $(VENV_READY) native ## Time the directory on two nodes, and simulate it on 50
	$(PY) -m bench.cluster
	$(PY) -m bench.directory
