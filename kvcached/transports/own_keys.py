"""What a node makes of its own credentials, beyond loading them."""

import hashlib
import logging
import os
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509

from kvcached.credentials import Credentials
from kvcached.endpoint import Endpoint
from kvcached.transports.pki import CA_LIFETIME, Authority

log = logging.getLogger(__name__)


def throwaway() -> Credentials:
    """Credentials that encrypt, and prove nothing."""
    return Credentials(*Authority("kvcached throwaway").issue(CA_LIFETIME), ca=None)


def reset_key(listen: Endpoint, credentials: Credentials) -> bytes:
    """A secret from the network that the next daemon on this address will have too."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        return os.urandom(32)
    private = b"" if credentials.ca is None else credentials.key
    return hashlib.sha256(b"kvcached.reset.v1" + boot + str(listen).encode() + private).digest()


def warn_if_out_of_date(credentials: Credentials, path: Path) -> None:
    """It is no error: the local cache works without peers, and a renewal needs no restart."""
    leaf = x509.load_pem_x509_certificates(credentials.chain)[0]
    if not leaf.not_valid_before_utc <= datetime.now(UTC) <= leaf.not_valid_after_utc:
        log.warning(
            "%s is valid only from %s to %s: peers will refuse this node until it is renewed",
            path,
            leaf.not_valid_before_utc,
            leaf.not_valid_after_utc,
        )
