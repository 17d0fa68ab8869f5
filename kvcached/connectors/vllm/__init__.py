"""vLLM's KV connector. Name this module in `kv_connector_module_path`."""

from kvcached.connectors.vllm._connector import KvcachedConnector

__all__ = ["KvcachedConnector"]
