"""kvcached beside other caches and beside the hardware's limits. See docs/performance.md."""
