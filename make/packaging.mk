CI_SUITES += test-313 test-floors test-install
TEST_DEPS += deploy-test-tools

VENV_313 := .venv-313
VENV_FLOORS := .venv-floors
# Between them, these use every dependency.
FLOOR_TESTS := tests/addresses tests/cli/test_top.py tests/config/test_reader.py \
	tests/disk/test_indexes.py tests/grpc_api/test_kv.py tests/admin/test_routes.py \
	tests/cluster/test_read_through.py::test_push_and_pull_by_node_id_or_a_members_endpoint \
	tests/policy/test_learned.py::test_it_conforms \
	tests/transports/test_mtls.py::test_certificates_from_another_kind_of_pki

.PHONY: dist deploy-test-tools test-313 test-floors test-install test-kubernetes

dist: $(VENV_READY) ## Build an sdist, a wheel with the Rust extension and one without, in dist/
	KVCACHED_NATIVE=0 $(PY) -m build --no-isolation
	CARGO_TARGET_DIR=$(CURDIR)/native/target $(PY) -m build --no-isolation

deploy-test-tools:
	$(call need,systemd-analyze,systemd)
	$(call need,/usr/sbin/setcap,libcap2-bin)

$(VENV_313)/.ready: pyproject.toml constraints.txt
	python=$$(scripts/need-conda python3.13 python=3.13) && $$python -m venv $(VENV_313)
	KVCACHED_NATIVE=0 $(VENV_313)/bin/python -m pip install --quiet --disable-pip-version-check \
		--constraint constraints.txt --editable '.[testing]' grpcio pytest pytest-timeout pytest-trio
	@touch $@

test-313: $(VENV_313)/.ready ## Test one node on Python 3.13, without the Rust extension
	KVCACHED_NATIVE=0 $(VENV_313)/bin/python -m pytest tests/addresses tests/core tests/grpc_api \
		tests/local tests/admin/test_routes.py --ignore tests/grpc_api/test_schema.py

# Only the package's own dependencies are held at their floors, so the test tools come afterwards.
$(VENV_FLOORS)/.ready: pyproject.toml | $(VENV_READY)
	$(BIN)/uv venv --quiet --clear --python $(PY) $(VENV_FLOORS)
	$(BIN)/uv pip install --quiet --python $(VENV_FLOORS) \
		--resolution lowest-direct --requirements pyproject.toml --extra testing
	$(BIN)/uv pip freeze --quiet --python $(VENV_FLOORS) > $(VENV_FLOORS)/floors.txt
	KVCACHED_NATIVE=0 $(BIN)/uv pip install --quiet --python $(VENV_FLOORS) \
		--constraints $(VENV_FLOORS)/floors.txt --editable . grpcio pytest pytest-timeout pytest-trio
	@touch $@

test-floors: $(VENV_FLOORS)/.ready ## Test with the lowest versions that pyproject.toml allows
	KVCACHED_NATIVE=0 $(VENV_FLOORS)/bin/python -m pytest $(FLOOR_TESTS)

test-install: $(VENV_READY) ## Run the daemon from each kind of package, installed afresh
	$(call need,git,git)
	@mkdir -p native/target
	$(PY) -m pytest -m install tests/packaging

test-kubernetes: $(VENV_READY) cluster-tools ## Install the chart on a real API server on loopback
	$(PY) -m pytest -m kubernetes tests/deploy
