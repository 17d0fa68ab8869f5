"""Deterministic simulation of whole daemons. See docs/simulation.md."""
