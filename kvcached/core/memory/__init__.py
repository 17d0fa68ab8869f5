"""The RAM tier's allocator: slots, free extents, and reclaiming room."""
