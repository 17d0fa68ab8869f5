"""The copy path and real vLLM on a GPU. `__main__` has the usage."""
