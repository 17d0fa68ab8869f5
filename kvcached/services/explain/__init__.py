"""What the cache saved, why requests missed, and what more room would buy."""
