# The GPU benchmark. GPU_PYTHON is an interpreter that has this package and vLLM's CUDA build.

GPU_PYTHON ?= python3

.PHONY: bench-gpu bench-gpu-rehearsal

bench-gpu: ## Measure the copy path and vLLM on a GPU (GPU_PYTHON=..., SECTIONS=...)
	env -u PYTHONDONTWRITEBYTECODE $(GPU_PYTHON) -m bench.gpu $(SECTIONS)

bench-gpu-rehearsal: vllm-env ## Run bench-gpu's code with a tiny model on a CPU
	$(VLLM_PY) -m bench.gpu --rehearse $(SECTIONS)
