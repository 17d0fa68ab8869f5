"""The name under which `core/admission.py` imports `UNKNOWN_SCOPE`."""

from kvcached.block import UNKNOWN_SCOPE

LEGACY_SCOPE = UNKNOWN_SCOPE
