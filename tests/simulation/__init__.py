"""Deterministic simulation of whole daemons. See docs/testing.md."""
