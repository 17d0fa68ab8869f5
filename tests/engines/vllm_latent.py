"""Importing this lets a worker cache latent attention on a CPU.

The backend there can decode after a prefix, though not prefill: so leave it one token.
"""

from kvcached.connectors.vllm import _internals

_internals.backends_without_prefixes = set


class Extension:
    """Name it as `worker_extension_cls`, and each worker imports this module."""
