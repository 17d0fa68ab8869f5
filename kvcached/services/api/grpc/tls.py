"""The TLS context of the gRPC port."""

from kvcached import credentials
from kvcached.abc import TlsFiles
from kvcached.config import SecurityConfig


class MutualTls:
    """Demands a client certificate from the CA. Raises `StartupError` for unusable files."""

    def __init__(self, security: SecurityConfig) -> None:
        self._files = TlsFiles(security.ca_file, security.cert_file, security.key_file)
        self._first = credentials.load(self._files)
        self._use(self._first)

    async def keep_renewed(self) -> None:
        await credentials.watch(self._files, self._first, self._use, "gRPC")

    def _use(self, current: credentials.Credentials) -> None:
        self.context = credentials.ssl_context(current, "h2", server=True)
