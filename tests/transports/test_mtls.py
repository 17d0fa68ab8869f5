import logging
import ssl
import time
from datetime import UTC, datetime, timedelta

import attrs
import pytest
import trio
from aioquic import tls
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from kvcached.abc import Endpoint, StartupError, TlsFiles, TransportSettings
from kvcached.testing.transport import write_tls_files
from kvcached.transports import quic, tcp
from kvcached.transports.engine import ALPN
from kvcached.transports.pki import Authority
from kvcached.wire import frame
from tests.support import run_cli
from tests.transports.old_peer import OldPeer
from tests.transports.rigs import HAS_QUINN, QUIC, QUIC_PAIRS, RIGS, TCP, on


def settings(mtls=None, **options):
    return TransportSettings(Endpoint("127.0.0.1", 0), memoryview(b""), mtls, options=options)


async def ask_with_no_certificate(node, request):
    if node.transport.engine != "tcp":
        with OldPeer() as client:
            return await client.request(node.endpoint, request, ALPN)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols([ALPN])
    async with await trio.open_tcp_stream(*node.endpoint) as plain:
        stream = trio.SSLStream(plain, context)
        try:
            await stream.send_all(request)
            return await stream.receive_some()
        except trio.BrokenResourceError:
            return b""


@on(*TCP, *QUIC)
async def test_a_client_that_shows_no_certificate_at_all(rig, mtls):
    request = frame.encode(frame.Message(b"aa"))
    async with rig.node() as open_node, rig.node(mtls=mtls) as closed_node:
        assert await ask_with_no_certificate(open_node, request) == request
        assert await ask_with_no_certificate(closed_node, request) == b""
        assert not closed_node.host.messages


async def test_neither_a_ticket_nor_a_connection_outlives_its_certificate(tmp_path):
    authority, lifetime = Authority(), timedelta(seconds=6)
    lasting = write_tls_files(tmp_path / "lasting", authority, authority)
    expiring = write_tls_files(tmp_path / "expiring", authority, authority, lifetime)
    expired_at = time.time() + lifetime.total_seconds() + 1.1

    async def case(rig, client_files, server_files, pooled):
        async with rig.node(mtls=client_files) as client, rig.node(mtls=server_files) as server:
            # The second round's ticket comes from a handshake that showed no certificate.
            for seed in range(2):
                client.transport.streams.disconnect(server.endpoint)
                assert await client.fetch(server, server.host.add(seed, 10))
                await client.transport.exchange(server.endpoint, b"")
            if not pooled:
                client.transport.streams.disconnect(server.endpoint)
            await trio.sleep(expired_at - time.time())
            await rig.fails(client.fetch(server, server.host.add(9, 10)), "an expired certificate")

    async with trio.open_nursery() as nursery:
        for name in ("tcp", "aioquic", "quinn")[: 3 if HAS_QUINN else 2]:
            for pooled in (False, True):
                nursery.start_soon(case, RIGS[name], lasting, expiring, pooled)
                nursery.start_soon(case, RIGS[name], expiring, lasting, pooled)


def rsa_certificate(name, issuer=None, *, is_ca=False, purpose=None):
    key = rsa.generate_private_key(65537, 2048)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    issuer_name, issuer_key = (issuer[0].subject, issuer[1]) if issuer else (subject, key)
    now, day = datetime.now(UTC), timedelta(days=1)
    builder = x509.CertificateBuilder(
        issuer_name, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
    ).add_extension(x509.BasicConstraints(is_ca, None), critical=True)
    if purpose:
        builder = builder.add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
    return builder.sign(issuer_key, SHA256()), key


@pytest.fixture(scope="module")
def company_pki(tmp_path_factory):
    """RSA, an intermediate CA and no host names: one node's files, and a web server's."""
    root = rsa_certificate("root", is_ca=True)
    middle = rsa_certificate("intermediate", root, is_ca=True)
    made = []
    for purpose in (None, x509.ExtendedKeyUsageOID.SERVER_AUTH):
        leaf, key = rsa_certificate("node", middle, purpose=purpose)
        folder = tmp_path_factory.mktemp("pki")
        files = TlsFiles(folder / "ca", folder / "chain", folder / "key")
        files.ca.write_bytes(root[0].public_bytes(Encoding.PEM))
        files.cert.write_bytes(b"".join(c.public_bytes(Encoding.PEM) for c in (leaf, middle[0])))
        files.key.write_bytes(
            key.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption())
        )
        made.append(files)
    return made


@on(*TCP, *QUIC_PAIRS)
async def test_certificates_from_another_kind_of_pki(rig, company_pki):
    node, web_server = company_pki
    async with rig.pair(mtls=node) as (near, far), rig.node(mtls=web_server) as stranger:
        block = far.host.add(1, 10)
        assert await near.fetch(far, block)
        await rig.fails(stranger.fetch(far, block), "a certificate that is not for clients")


@on(*TCP, *QUIC)
async def test_a_half_written_renewal_keeps_the_old_certificate(rig, mtls, tmp_path, caplog):
    copy = attrs.evolve(mtls, key=tmp_path / "copy.key")
    copy.key.write_bytes(mtls.key.read_bytes())
    async with rig.node(mtls=copy) as node, rig.node(mtls=mtls) as other:
        copy.key.write_bytes(Authority().issue()[1])
        await rig.eventually(lambda: "is not the key of" in caplog.text, "it complains")
        assert await other.fetch(node, node.host.add(1, 10))


@pytest.mark.parametrize(
    ("field", "content", "message"),
    [
        ("ca", None, "cannot read .*security.ca_file"),
        ("ca", b"", "no PEM certificate: correct security.ca_file"),
        ("cert", b"junk", "no PEM certificate: correct security.cert_file"),
        ("key", b"junk", "no PEM private key"),
        ("key", Authority().key, "is not the key of"),
    ],
    ids=["missing", "empty", "bad-certificate", "bad-key", "other-key"],
)
def test_unusable_files_stop_the_start(mtls, field, content, message):
    path = getattr(mtls, field)
    path.unlink()
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(StartupError, match=message):
        tcp.create(settings(mtls))


def test_aioquic_without_our_hooks_stops_the_start(mtls, monkeypatch):
    monkeypatch.delattr(tls.Context, "_server_expect_finished")
    with pytest.raises(StartupError, match="install aioquic=="):
        quic.create(settings(mtls, engine="aioquic"))


@pytest.mark.parametrize(
    "options", [{"engine": "fast"}, {"engnie": "auto"}, {"max_connections": 0}]
)
def test_bad_options_are_named(options):
    with pytest.raises(StartupError, match=next(iter(options))):
        quic.create(settings(**options))


@on(*TCP, *QUIC)
async def test_the_log_names_the_engine_and_does_not_warn_on_loopback(rig, caplog):
    caplog.set_level(logging.INFO, "kvcached")
    async with rig.node() as node:
        assert f"{node.transport.engine} on {node.endpoint}" in caplog.text
        assert "mTLS is off" not in caplog.text


async def test_pki_init_makes_files_that_work_and_overwrites_nothing(tmp_path):
    folder = tmp_path / "new" / "pki"
    assert run_cli("pki", "init", folder).returncode == 0
    files = TlsFiles(folder / "ca.crt", folder / "leaf.crt", folder / "leaf.key")
    assert [path.stat().st_mode & 0o777 for path in folder.glob("*.key")] == [0o600, 0o600]
    async with RIGS["tcp"].pair(mtls=files) as (near, far):
        assert await near.fetch(far, far.host.add(1, 10))

    files.ca.unlink()
    before = {path: path.read_bytes() for path in folder.iterdir()}
    again = run_cli("pki", "init", folder)
    assert (again.returncode, "ca.key exists" in again.stderr) == (1, True)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
