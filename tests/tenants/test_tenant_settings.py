"""`[kv.tenants.NAME]` in the config."""

import pytest

from kvcached.config import dump_config, load_config
from kvcached.errors import ConfigError


@pytest.fixture
def load(tmp_path):
    def write_and_load(text):
        (tmp_path / "kv.toml").write_text(text)
        return load_config(tmp_path / "kv.toml")

    return write_and_load


def test_the_tables_are_read_merged_with_the_environment_and_printed_back(load, monkeypatch):
    monkeypatch.setenv("KVCACHED_KV_TENANTS", "{ a.limit = 0.5 }")
    config = load('[kv.tenants.a]\nreserved = 0.1\n[kv.tenants."b.c"]\nreserved = 0.9\n')
    assert config.kv.tenants == {"a": (0.1, 0.5), "b.c": (0.9, 1)}
    monkeypatch.delenv("KVCACHED_KV_TENANTS")
    assert load(dump_config(config)).kv.tenants == config.kv.tenants


@pytest.mark.parametrize(
    ("tables", "complaint"),
    [
        ("a = { reserved = 0.5, limit = 0.4 }", "reserved of tenant 'a' to be at most its limit"),
        ("a.reserved = 0.6\nb.reserved = 0.5", "add up to at most 1, not 1.1"),
        ("a.limt = 0.5", "only reserved and limit for tenant 'a', not 'limt'"),
        ("a.limit = 50", "limit of tenant 'a' to be a fraction from 0 to 1"),
        ("a.limit = nan", "a fraction from 0 to 1"),
        ('a.limit = "0.5"', "without quotes"),
        ("limit = 0.5", "one table for each tenant"),
        ('"" = {}', "a tenant's name"),
        ('"a\\nb" = {}', "a tenant's name"),
        ("".join(f"t{n} = {{}}\n" for n in range(65)), "at most 64 tenants"),
    ],
)
def test_a_mistake_is_an_error_that_says_what_is_allowed(load, tables, complaint):
    with pytest.raises(ConfigError, match=complaint):
        load(f"[kv.tenants]\n{tables}\n")
