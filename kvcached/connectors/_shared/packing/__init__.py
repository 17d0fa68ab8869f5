"""Lossless packing of bfloat16 blocks: the format, and its code for a CPU and for a GPU."""
