"""One set of credentials in aioquic's terms, with the session tickets that stem from it."""

import math
import ssl
import time
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from aioquic import tls
from aioquic.quic.configuration import QuicConfiguration
from aioquic.quic.packet import QuicProtocolVersion
from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from cryptography.x509.oid import ExtendedKeyUsageOID
from OpenSSL import crypto

from kvcached.credentials import Credentials
from kvcached.transports.engine import SERVER_NAME, EngineSettings

CONNECTION_ID_BYTES = 8
_MAX_TICKETS = 4096
_CIPHERS = [
    tls.CipherSuite.TLS_AES_128_GCM_SHA256,
    tls.CipherSuite.TLS_AES_256_GCM_SHA384,
    tls.CipherSuite.TLS_CHACHA20_POLY1305_SHA256,
]


class Ticket(NamedTuple):
    session: tls.SessionTicket
    trusted_until: float
    """The Unix time at which the certificate that the peer once showed runs out."""


class Identity:
    def __init__(self, settings: EngineSettings, credentials: Credentials) -> None:
        self.settings = settings
        self._chain = x509.load_pem_x509_certificates(credentials.chain)
        self._key = load_pem_private_key(credentials.key, password=None)
        self._tickets: dict[Hashable, Ticket] = {}
        self._store: crypto.X509Store | None = None
        if credentials.ca is not None:
            self._store = crypto.X509Store()
            self._store.set_flags(crypto.X509StoreFlags.PARTIAL_CHAIN)
            for authority in x509.load_pem_x509_certificates(credentials.ca):
                self._store.add_cert(crypto.X509.from_cryptography(authority))

    @property
    def verifies(self) -> bool:
        return self._store is not None

    def configuration(self, *, is_client: bool) -> QuicConfiguration:
        limits = self.settings.limits
        return QuicConfiguration(
            is_client=is_client,
            alpn_protocols=list(self.settings.alpns),
            certificate=self._chain[0],
            certificate_chain=self._chain[1:],
            private_key=self._key,
            cipher_suites=_CIPHERS,
            connection_id_length=CONNECTION_ID_BYTES,
            idle_timeout=limits.idle_seconds,
            initial_rtt=0.05,
            max_data=limits.connection_window_bytes,
            # Small enough that streams which nobody reads yet cannot starve the others.
            max_stream_data=min(limits.stream_window_bytes, limits.connection_window_bytes // 16),
            server_name=SERVER_NAME if is_client else None,
            supported_versions=[QuicProtocolVersion.VERSION_1],
            # aioquic's check includes the host name, so `verify` takes its place.
            verify_mode=ssl.CERT_NONE,
        )

    def verify(self, chain: Sequence[x509.Certificate], *, of_server: bool) -> float:
        """The Unix time until which this peer is trusted. Raises a TLS alert if it is not."""
        if self._store is None:
            return math.inf
        if not chain:
            raise tls.AlertBadCertificate("a certificate is required")
        try:
            leaf, *others = (crypto.X509.from_cryptography(entry) for entry in chain)
            path = crypto.X509StoreContext(self._store, leaf, others).get_verified_chain()
            _check_purpose(chain[0], of_server)
        except (crypto.X509StoreContextError, crypto.Error, ValueError) as error:
            raise tls.AlertBadCertificate(f"untrusted certificate: {error}") from None
        return min(entry.to_cryptography().not_valid_after_utc.timestamp() for entry in path)

    def keep_ticket(self, key: Hashable, ticket: Ticket) -> None:
        self._tickets.pop(key, None)
        self._tickets[key] = ticket
        if len(self._tickets) > _MAX_TICKETS:
            del self._tickets[next(iter(self._tickets))]

    def take_ticket(self, key: Hashable) -> Ticket | None:
        """A ticket works once, so that early data cannot be replayed to this process."""
        ticket = self._tickets.pop(key, None)
        if ticket is None or ticket.trusted_until <= time.time() or not ticket.session.is_valid:
            return None
        return ticket


def _check_purpose(leaf: x509.Certificate, of_server: bool) -> None:
    needed = ExtendedKeyUsageOID.SERVER_AUTH if of_server else ExtendedKeyUsageOID.CLIENT_AUTH
    for extension in leaf.extensions:
        if isinstance(extension.value, x509.ExtendedKeyUsage) and needed not in extension.value:
            raise ValueError(f"it is not for {'servers' if of_server else 'clients'}")
