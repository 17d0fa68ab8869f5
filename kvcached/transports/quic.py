"""`transport = "quic"`: quinn if the native extension is built, else aioquic."""

from collections.abc import Callable

import attrs

from kvcached.abc.transport import Transport, TransportSettings
from kvcached.errors import ConfigError
from kvcached.transports.cognitora import BilingualTransport
from kvcached.transports.engine import Engine, EngineSettings


def create(settings: TransportSettings) -> Transport:
    options = dict(settings.options)
    make_engine = _choose(options.pop("engine", "auto"))
    return BilingualTransport(attrs.evolve(settings, options=options), make_engine)


def _choose(name: object) -> Callable[[EngineSettings], Engine]:
    if name not in ("auto", "native", "aioquic"):
        raise ConfigError(
            f'kv.plugins.quic.engine must be "auto", "native" or "aioquic", not {name!r}'
        )
    if name != "aioquic":
        try:
            from kvcached.transports.quinn import QuinnEngine
        except ImportError as error:
            if name == "native":
                raise ConfigError(
                    f"the native QUIC engine is not available ({error}): install again with a "
                    'Rust toolchain present, or set kv.plugins.quic.engine = "auto"'
                ) from None
        else:
            return QuinnEngine
    from kvcached.transports.pyquic.engine import AioquicEngine

    return AioquicEngine
