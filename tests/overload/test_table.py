"""docs/limits.md against the code."""

import pkgutil
import re
from pathlib import Path

import pytest

import kvcached

PAGE = Path(__file__).parents[2] / "docs" / "limits.md"
CELLS = [line.split("|")[1:-1] for line in PAGE.read_text().splitlines() if line.startswith("| ")]
ROWS = [(what, limit, re.findall("`(.*?)`", names)) for what, limit, _, names in CELLS[1:]]
UNITS = {"": 1, "%": 0.01, " KiB": 1 << 10, " MiB": 1 << 20, " GiB": 1 << 30}


def value_of(name):
    owner, _, attribute = name.rpartition(".")
    found = pkgutil.resolve_name(f"kvcached.{owner}")
    return getattr(found() if isinstance(found, type) else found, attribute)


@pytest.mark.parametrize(("what", "limit", "names"), [row for row in ROWS if row[1].strip()])
def test_each_figure_is_its_constant(what, limit, names):
    figures = re.findall(r"(\d+(?:,\d{3})*)(%| [KMG]iB|)", limit)
    stated = [int(digits.replace(",", "")) * UNITS[unit] for digits, unit in figures]
    assert stated == list(map(value_of, names)) != []


def test_every_limit_of_a_listener_is_in_the_table():
    root, listed = Path(kvcached.__file__).parent, {name for *_, names in ROWS for name in names}
    limits = {
        ".".join([*path.relative_to(root).with_suffix("").parts, name])
        for folder in ("local", "grpc", "admin", "commands")
        for path in (root / "services/api" / folder).glob("*.py")
        for name in re.findall(r"^(MAX_\w+) =", path.read_text(), re.M)
    }
    assert len(limits) > 10 and limits <= listed
