"""Loading, checking and renewing a node's TLS credentials, for its peers and for gRPC."""

import logging
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import attrs
import trio
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from kvcached.abc.transport import TlsFiles
from kvcached.errors import StartupError
from kvcached.libc import memory_file

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
MAX_PEM_BYTES = 1 << 20
_Parsed = TypeVar("_Parsed")


@attrs.frozen
class Credentials:
    """PEM data that has been checked: it parses, and the key belongs to the certificate."""

    chain: bytes
    key: bytes = attrs.field(repr=False)
    ca: bytes | None
    """If set, both sides verify the other's chain and dates. With None, neither verifies."""


def load(files: TlsFiles) -> Credentials:
    """Read and check the files, or raise `StartupError`."""
    credentials = _read_all(files)
    _check(files, credentials)
    return credentials


async def watch(
    files: TlsFiles, current: Credentials, renew: Callable[[Credentials], None], user: str
) -> None:
    """Call `renew` whenever the files change. While they are unusable, the old ones stay.

    `renew` may refuse them with `StartupError`. `user` names its owner in the log.
    """
    seen, complaint = current, ""
    while True:
        await trio.sleep(POLL_SECONDS)
        try:
            found = await trio.to_thread.run_sync(_read_all, files, abandon_on_cancel=True)
            if found == seen:
                continue
            seen = found
            _check(files, found)
            renew(found)
        except StartupError as error:
            if str(error) != complaint:
                log.warning("%s: keeping the certificate in use: %s", user, error)
            complaint = str(error)
        else:
            complaint = ""
            log.info("%s: new connections use the renewed %s", user, files.cert)


def ssl_context(credentials: Credentials, alpn: str, *, server: bool) -> ssl.SSLContext:
    """TLS 1.3 that compares no host name. Raises `StartupError`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.set_alpn_protocols([alpn])
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE if credentials.ca is None else ssl.CERT_REQUIRED
    if server:
        # A resumed session would skip the check of the certificate's dates.
        context.num_tickets = 0
    try:
        if credentials.ca is not None:
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            context.load_verify_locations(cadata=credentials.ca.decode("ascii", "ignore"))
        # `ssl` takes keys only from files, and this one must not reach a disk.
        with open(memory_file("kvcached-key"), "wb", buffering=0) as file:
            file.write(credentials.chain + b"\n" + credentials.key)
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    except ssl.SSLError as error:
        raise StartupError(
            f"OpenSSL rejects the certificates ({error.reason}): replace those under [security]"
        ) from None
    except OSError as error:
        raise StartupError(
            f"cannot pass the key to OpenSSL ({error.strerror}): "
            "mount /proc, or raise the limit on open files"
        ) from None
    return context


def _read_all(files: TlsFiles) -> Credentials:
    return Credentials(
        _read(files.cert, "cert_file"), _read(files.key, "key_file"), _read(files.ca, "ca_file")
    )


def _read(path: Path, setting: str) -> bytes:
    try:
        with open(path, "rb") as file:
            pem = file.read(MAX_PEM_BYTES + 1)
    except OSError as error:
        raise StartupError(
            f"cannot read {path} ({error.strerror}): correct security.{setting}, "
            "or make trial certificates with `kvcached pki init DIR`"
        ) from None
    if len(pem) > MAX_PEM_BYTES:
        raise StartupError(
            f"{path} is larger than {MAX_PEM_BYTES} bytes: correct security.{setting}"
        )
    return pem


def _check(files: TlsFiles, credentials: Credentials) -> None:
    certificates = x509.load_pem_x509_certificates
    _parse(certificates, credentials.ca or b"", files.ca, "ca_file", "certificate")
    leaf = _parse(certificates, credentials.chain, files.cert, "cert_file", "certificate")[0]
    key = _parse(
        lambda pem: load_pem_private_key(pem, password=None),
        credentials.key,
        files.key,
        "key_file",
        "private key without a passphrase",
    )
    if key.public_key() != leaf.public_key():
        raise StartupError(
            f"{files.key} is not the key of {files.cert}: "
            "set security.key_file and security.cert_file to a matching pair"
        )


def _parse(
    parser: Callable[[bytes], _Parsed], pem: bytes, path: Path, setting: str, kind: str
) -> _Parsed:
    try:
        return parser(pem)
    except (ValueError, TypeError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise StartupError(f"{path} holds no PEM {kind}: correct security.{setting}") from None
