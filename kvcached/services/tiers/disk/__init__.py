"""The SSD tier: saving, loading, its index, its health, and the small files beside the blocks."""
