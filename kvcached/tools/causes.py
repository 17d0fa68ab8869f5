"""The causes of a miss, in words."""

from collections.abc import Mapping
from typing import Any

from kvcached.tools.units import duration


def why(finding: Mapping[str, Any]) -> str:
    """From a row that has `cause`, `lost_seconds_ago` and `detail`."""
    text = str(finding["cause"]).replace("_", " ") or "nothing missing"
    if finding["lost_seconds_ago"] is not None:
        text += f" {duration(max(finding['lost_seconds_ago'], 1e-3))} earlier"
    return f"{text}: {finding['detail']}" if finding["detail"] else text
