"""The object tier: packs of blocks in a bucket, which nodes share and which outlives them."""
