"""Lossless packing: what real KV looks like, how much more a cache holds, and how fast."""
