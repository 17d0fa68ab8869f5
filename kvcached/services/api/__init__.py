"""The front ends. They reach the cache only through `kvcached.services.cache`."""
