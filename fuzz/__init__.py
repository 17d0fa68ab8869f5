"""Fuzzers for every parser. See docs/testing.md."""

from pathlib import Path

TARGETS = (
    "frames",
    "messages",
    "requests",
    "records",
    "arena",
    "directory",
    "traces",
    "packed",
    "tenants",
    "objects",
)
FINDINGS = Path(__file__).parent / "findings"
"""Inputs that once broke a target, in a folder named after it."""
