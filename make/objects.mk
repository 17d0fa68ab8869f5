# The object tier: a real MinIO for its tests and its benchmark.

TEST_DEPS += objects-tools

.PHONY: objects-tools bench-objects

# tests/objects/minio.py names the same release.
objects-tools:
	@scripts/need-conda minio minio-server=2025.01.20.14.49.07 >/dev/null

bench-objects: $(VENV_READY) native objects-tools ## Time a 1 GiB prefix from the object store
	$(PY) -m bench.objects
