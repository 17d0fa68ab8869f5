import re
import tomllib
from pathlib import Path

import attrs
import pytest
import tomli_w
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvcached.config import Config, dump_config, load_config
from kvcached.config.machine import machine_warnings
from kvcached.config.schema import TABLES
from kvcached.errors import ConfigError

KEYS = [(table, field.name) for table, kind in TABLES.items() for field in attrs.fields(kind)]
PATH_KEYS = [
    (table, field.name)
    for table, kind in TABLES.items()
    for field in attrs.fields(kind)
    if "Path" in str(field.type)
]
PLATFORM = """
[router]
listen_http = "0.0.0.0:8080"

[models."org/name"]
tp = 2

[cluster]
name = "prod"
etcd_endpoints = ["http://127.0.0.1:2379"]

[kv]
listen = "127.0.0.1:7000"  # café
ram_gib = 0.5
transport = "quic"

[kv.plugins.quic]
engine = "aioquic"
"""


def test_cognitoras_defaults(load):
    shown = tomllib.loads(dump_config(load("")))
    expected = {
        "kv": {
            "listen": "0.0.0.0:7090",
            "uds": "",
            "ram_gib": 4,
            "ssd_dir": "/var/lib/cognitora/kv/ssd",
            "ssd_gib": 64,
            "ssd_ttl_secs": 86400,
            "ram_high_watermark": 0.9,
            "evict_interval_ms": 1000,
            "index_dir": "/var/lib/cognitora/kv/index",
            "transport": "quic",
            "quic_listen": "0.0.0.0:7091",
            "block_size_tokens": 16,
            "admin_listen": "127.0.0.1:9091",
        },
        "cluster": {"name": "cognitora", "state_backend": "etcd", "etcd_endpoints": []},
        "security": {
            "require_mtls": False,
            "ca_file": "/etc/cognitora/pki/ca.crt",
            "cert_file": "/etc/cognitora/pki/leaf.crt",
            "key_file": "/etc/cognitora/pki/leaf.key",
        },
    }
    assert {
        name: {key: shown[name][key] for key in keys} for name, keys in expected.items()
    } == expected


def test_a_platforms_file_is_read_in_silence(load, caplog):
    config = load(PLATFORM)
    assert config.kv.listen == ("127.0.0.1", 7000)
    assert config.kv.ram_bytes == 1 << 29
    assert config.kv.plugins == {"quic": {"engine": "aioquic"}}
    assert config.cluster.name == "prod"
    assert not caplog.messages


@pytest.mark.parametrize(
    ("text", "port"),
    [
        ("[router]", 7092),
        ("[agent]", 7092),
        ('[router]\nlisten_admin = "0.0.0.0:9191"', 9091),
        ('[router]\nlisten_http = "0.0.0.0:7092"', 7093),
        ('[router]\n[kv]\nquic_listen = "0.0.0.0:7092"', 7093),
        ('[router]\n[kv]\nadmin_listen = "0.0.0.0:9500"', 9500),
        ("[another_program]", 9091),
    ],
)
def test_the_default_admin_port_keeps_clear_of_the_platforms(load, caplog, text, port):
    config = load(text)
    assert config.kv.admin_listen.port == port
    assert load(dump_config(config)).kv.admin_listen.port == port
    assert not caplog.messages


def test_a_chosen_port_that_the_platform_needs_is_kept_aloud(load, caplog, monkeypatch):
    monkeypatch.setenv("KVCACHED_KV_ADMIN_LISTEN", "0.0.0.0:9091")
    assert load('[agent]\nlisten = "0.0.0.0:7090"').kv.admin_listen.port == 9091
    assert "kv.admin_listen and router.listen_admin are both on port 9091" in caplog.text
    assert "kv.listen and agent.listen are both on port 7090" in caplog.text


@pytest.mark.parametrize(
    "saved",
    [
        PLATFORM.encode("utf-8-sig"),
        PLATFORM.encode("utf-16"),
        PLATFORM.replace("\n", "\r\n"),
        PLATFORM.replace("\n", "\r"),
        PLATFORM.replace('"quic"', '" QUIC "'),
        PLATFORM.replace("http://127.0.0.1:2379", "HTTP://127.0.0.1:2379/"),
        PLATFORM.replace("0.5", "0.5\nevict_interval_ms = 1e3"),
    ],
    ids=["bom", "utf-16", "crlf", "cr", "capitals", "url", "exponent"],
)
def test_other_ways_to_write_the_same(load, saved):
    assert load(saved) == load(PLATFORM)


def test_older_spellings(load, caplog):
    config = load("""
        kv = { listen_grpc = "127.0.0.1:1", listen_quic = "[::1]:2" }
        cluster = { etcd = ["a:2379", "https://b:2379"] }
        security = { client_ca_file = "/ca", require_mtls = true }
    """)
    assert (config.kv.listen, config.kv.quic_listen) == (("127.0.0.1", 1), ("::1", 2))
    assert config.cluster.etcd_endpoints == ("http://a:2379", "https://b:2379")
    assert config.security.ca_file == Path("/ca")
    assert not caplog.messages


def test_the_newer_spelling_wins_aloud(load, caplog):
    assert load('kv = { listen = "a:1", listen_grpc = "a:2" }').kv.listen.port == 1
    assert "kv.listen_grpc is ignored" in caplog.text


def test_bare_etcd_addresses_use_tls_if_it_is_set_up(load):
    config = load('cluster = { etcd = ["a:1"], etcd_ca_file = "/ca" }')
    assert config.cluster.etcd_endpoints == ("https://a:1",)


def test_sizes_are_whole_pages(load):
    kv = load("kv = { ram_gib = 0.001, ssd_gib = 0 }").kv
    assert (kv.ram_bytes, kv.ssd_bytes, kv.retain_bytes) == (262 * 4096, 0, 0)
    assert load("kv.ssd_gib = 8").kv.retain_bytes == 2 << 30
    assert load("kv.retain_gib = 0").kv.retain_bytes == 0


def test_empty_values_and_home(load, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    kv = load('kv = { uds = "", admin_listen = "", ram_path = "", ssd_dir = "~/ssd" }').kv
    assert (kv.uds, kv.admin_listen, kv.ram_path) == (None, None, None)
    assert kv.ssd_dir == (Path("/home/me/ssd"),)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("kv.ram_gb = 1", "the nearest known key is kv.ram_gib"),
        ("kv.SSD-DIR = 1", "the nearest known key is kv.ssd_dir"),
        ("kv.peers = []", "the nearest known key is cluster.peers"),
        ("ram_gib = 1", "it belongs under [kv]"),
        ("KV.ram_gib = 1", "did you mean [kv]?"),
    ],
)
def test_unknown_keys_warn(load, caplog, line, advice):
    assert load(line) == Config()
    [warning] = caplog.messages
    assert "kv.toml" in warning and advice in warning


@pytest.mark.parametrize(
    "key", ["security.require_mlts", "kv.require_mtls", "require_mtls", "Security.require_mtls"]
)
def test_a_misplaced_demand_for_mtls_is_an_error(load, key):
    with pytest.raises(ConfigError, match=f"{key} = true would have no effect"):
        load(f"{key} = true")


@pytest.mark.parametrize(
    ("line", "allowed"),
    [
        ("kv.ram_gib = 0", "GiB from 0.000004"),
        ("kv.ram_gib = nan", "GiB"),
        ("kv.ram_gib = true", "GiB"),
        ('kv.ram_gib = "4G"', "without quotes or a unit"),
        ("kv.ssd_gib = -1", "GiB from 0"),
        ("kv.ssd_gib = 1e-09", "one page"),
        ("kv.ssd_ttl_secs = 1.5", "whole number"),
        ("kv.ram_high_watermark = 90", "at most 1"),
        ("kv.ram_high_watermark = 0", "above 0"),
        ("kv.evict_interval_ms = 0", "from 1"),
        ('kv.transport = "udp"', '"quic", "rdma", "tcp"'),
        ('kv.policy = "mru"', '"lru"'),
        ("kv.listen = 7090", "host:port"),
        ('kv.listen_grpc = "localhost:70000"', "65535"),
        ('kv.listen = "a..b:1"', "host:port"),
        (f'kv.uds = "/{"x" * 103}"', "103 bytes"),
        ('kv.ssd_dir = ""', "not empty"),
        ("kv.ssd_dir = []", "a list of 1 to 64"),
        ('kv.ssd_dir = "/a,/b"', "in brackets"),
        ('kv.ssd_dir = ["/a", "/a/"]', "only once"),
        ('kv.ssd_dir = ["/a", 1]', "in quotes"),
        ('kv.ssd_dir = "a\\u0000"', "control characters"),
        ('kv.index_dir = "/var/lib/cognitora/kv/ssd"', "other than kv.ssd_dir"),
        ("kv.plugins = 1", "[kv.plugins.quic]"),
        ('cluster.name = "a/b"', "no slash"),
        ('cluster.peers = "a:1"', "a list"),
        ('cluster.peers = ["a:0"]', "port 1 to"),
        ('cluster.etcd_endpoints = ["ftp://a:1"]', "http://"),
        ('cluster.etcd_cert_file = "/c"', "etcd_key_file"),
        ('security.require_mtls = "yes"', "true or false"),
        ('security.allow = "10.0.0.0/8"', '["10.0.0.0/8"'),
        ('security.allow = ["10.1.2.3/8"]', "no host bits"),
        ('security.allow = ["router"]', "an IP address"),
        ('security.allow = ["::ffff:10.0.0.1"]', "no ::ffff:"),
        ("kv = 1", "[kv]"),
    ],
)
def test_a_wrong_value_names_file_key_value_and_what_is_allowed(load, tmp_path, line, allowed):
    with pytest.raises(ConfigError) as caught:
        load(line)
    start, _, rest = str(caught.value).partition(": expected ")
    assert start == f"{tmp_path / 'kv.toml'}: {line}"
    assert allowed in rest


@pytest.mark.parametrize(("table", "key"), PATH_KEYS)
def test_no_path_may_be_a_url(load, table, key):
    with pytest.raises(ConfigError, match=f"{table}.{key} = .*not a URL"):
        load(f'{table}.{key} = "s3://bucket/kv"')


def test_certificates_that_go_unused_draw_a_warning(load, caplog):
    files = 'ca_file = "/a", cert_file = "/b", key_file = "/c"'
    load(f"security = {{ {files}, require_mtls = true }}")
    load(dump_config(Config()))
    assert not caplog.messages
    load(f"security = {{ {files} }}")
    (warning,) = caplog.messages
    assert "set security.require_mtls = true" in warning


def test_a_number_too_long_to_print_is_named(load):
    with pytest.raises(ConfigError, match=r"kv\.ram_gib = a number with thousands"):
        load("kv.ram_gib = 0x" + "f" * 9000)


def test_every_wrong_value_is_reported_at_once(load):
    with pytest.raises(ConfigError, match=r"kv\.ram_gib = -1.*kv\.ssd_gib = -1.*cluster\.name"):
        load("kv = { ram_gib = -1, ssd_gib = -1 }\ncluster.name = 1")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[kv]\nram_gib = 4G\n", "line 2.*ram_gib = 4G"),
        ("[kv]\nram_gib =\xa04\n", r"ram_gib =\\xa04"),
        (b"[kv]\n# caf\xe9\n", "save it as UTF-8"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("\n" + "a." * 30_000 + "a = 1", "line 2 has a key of over 16 dotted parts"),
        ("x = { y = 1, " + "'a' . \"b\"." * 9000 + "a = 1 }", "over 16 dotted parts"),
        ("#" * (2 << 20), "larger than"),
    ],
    ids=["syntax", "no-break-space", "latin-1", "deep", "long-key", "long-inline-key", "huge"],
)
def test_files_that_are_not_toml(load, content, cause):
    with pytest.raises(ConfigError, match=rf"kv\.toml: not valid TOML: .*{cause}"):
        load(content)


SCALARS = st.one_of(
    st.booleans(), st.integers(), st.floats(), st.dates(), st.text(), st.text("a1.:/[]~ ")
)


@settings(suppress_health_check=list(HealthCheck), max_examples=150)
@given(key=st.sampled_from(KEYS), value=SCALARS | st.lists(SCALARS, max_size=2))
def test_any_value_is_refused_or_reads_back(load, key, value):
    try:
        config = load(tomli_w.dumps({key[0]: {key[1]: value}}))
    except ConfigError as error:
        assert key[1] in str(error) and "\n" not in str(error)
    else:
        assert dump_config(load(dump_config(config))) == dump_config(config)
        assert all(machine_warnings(config))


def test_look_up_order(tmp_path, system, monkeypatch):
    assert load_config() == Config()
    system.mkdir()
    files = [system / "cognitora.toml", tmp_path / "env.toml", tmp_path / "option.toml"]
    for size, path in enumerate(files, 1):
        path.write_text(f"kv.ram_gib = {size}")
    assert load_config().kv.ram_gib == 1
    monkeypatch.setenv("CGN_CONFIG", str(files[1]))
    assert load_config().kv.ram_gib == 2
    assert load_config(files[2]).kv.ram_gib == 3
    files[1].unlink()
    with pytest.raises(ConfigError, match=r"env\.toml \(named by \$CGN_CONFIG\).*No such file"):
        load_config()


def test_the_manual_lists_every_key_with_its_default():
    manual = (Path(__file__).parents[2] / "docs/configuration.md").read_text(encoding="utf-8")
    documented = {}
    for table, section in re.findall(r"^## `\[(\w+)\]`\n(.*?)(?=^## |\Z)", manual, re.M | re.S):
        rows = re.findall(r"^\| `(\w+)` \| `(.*?)`", section, re.M)
        documented[table] = tomllib.loads("\n".join(f"{key} = {value}" for key, value in rows))
    assert documented == tomllib.loads(dump_config(Config()))
    for table, kind in TABLES.items():
        for field in attrs.fields(kind):
            if older := field.metadata["older"]:
                assert f"| `{table}.{older}` | `{table}.{field.name}` |" in manual
