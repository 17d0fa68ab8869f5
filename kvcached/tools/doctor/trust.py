"""The check of this node's certificates."""

import stat
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.x509.oid import ExtendedKeyUsageOID
from OpenSSL import crypto

from kvcached import credentials
from kvcached.abc import TlsFiles
from kvcached.config import Config
from kvcached.tools.doctor.finding import Finding

_NOTICE = timedelta(days=14)
_RENEW = "renew it; the daemon picks up new files by itself"


def certificates(config: Config) -> Iterator[Finding]:
    security = config.security
    if not security.require_mtls:
        if config.names_certificates:
            detail = "mTLS is off, so the certificates in [security] are not used"
            yield Finding("warn", detail, "set security.require_mtls = true, or remove them")
        else:
            yield Finding("skip", "mTLS is off")
        return
    files = TlsFiles(security.ca_file, security.cert_file, security.key_file)
    loaded = credentials.load(files)
    chain = x509.load_pem_x509_certificates(loaded.chain)
    authorities = x509.load_pem_x509_certificates(loaded.ca or b"")
    problems = list(_problems(files, chain, authorities))
    yield from problems or [Finding("ok", f"valid until {chain[0].not_valid_after_utc:%Y-%m-%d}")]


def _problems(
    files: TlsFiles, chain: list[x509.Certificate], authorities: list[x509.Certificate]
) -> Iterator[Finding]:
    leaf, now = chain[0], datetime.now(UTC)
    if now > leaf.not_valid_after_utc:
        yield Finding("fail", f"{files.cert} expired at {leaf.not_valid_after_utc}", _RENEW)
    elif now < leaf.not_valid_before_utc:
        detail = f"{files.cert} is valid only from {leaf.not_valid_before_utc}"
        yield Finding("fail", detail, "set this machine's clock")
    else:
        store = crypto.X509Store()
        # As the daemon does, accept an intermediate CA as the anchor.
        store.set_flags(crypto.X509StoreFlags.PARTIAL_CHAIN)
        for authority in authorities:
            store.add_cert(crypto.X509.from_cryptography(authority))
        first, *rest = map(crypto.X509.from_cryptography, chain)
        try:
            verified = crypto.X509StoreContext(store, first, rest).get_verified_chain()
        except crypto.X509StoreContextError as error:
            fix = "set security.ca_file to the valid CA that signed it, on every node"
            yield Finding("fail", f"{files.ca} does not vouch for {files.cert} ({error})", fix)
        else:
            end = min(each.to_cryptography().not_valid_after_utc for each in verified)
            if end < now + _NOTICE:
                yield Finding("warn", f"{files.cert} or its issuer expires at {end}", _RENEW)
    both = {ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH}
    for extension in leaf.extensions:
        if isinstance(extension.value, x509.ExtendedKeyUsage) and not both <= set(extension.value):
            fix = "issue it for serverAuth and clientAuth"
            yield Finding("fail", f"{files.cert} is not for both ends of a connection", fix)
    if files.key.stat().st_mode & stat.S_IROTH:
        yield Finding("warn", f"every user can read {files.key}", f"chmod o-r {files.key}")
