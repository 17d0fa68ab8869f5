"""Turns LMCache's keys into scopes and digests.

A key covers the model's name, the rank, the object group, `cache_salt`, and the tokens and images.
It leaves out the weights, and the shapes and types of the tensors.
"""

import dataclasses
import json
import logging
import secrets
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kvcached import Scope
from kvcached.connectors._shared.identity import fingerprint
from kvcached.connectors._shared.uncached import Uncached
from kvcached.connectors.lmcache._fit import LMCACHE

logger = logging.getLogger(__name__)

# What a request may set in `kv_transfer_params`. They say how much to load or store, and not what.
HARMLESS_OPTIONS = (
    "lmcache.hint.engine_computed_tokens",
    "lmcache.max_offload_tokens",
    "lmcache.skip_load",
)
_OPT_OUT = "lmcache.skip_save"


class Layout(NamedTuple):
    shapes: str
    dtypes: str


class Row(NamedTuple):
    """The keys of one task that differ only in their chunk. They come in the tokens' order."""

    scope: Scope
    positions: list[int]
    digests: list[bytes]


class Names:
    """Thread-safe."""

    def __init__(self, model: str | None, revision: str | None, chunk_size: int) -> None:
        if revision is None:
            logger.warning(
                "LMCache's keys do not identify a model's weights, so kvcached shares this "
                "server's KV with no other and not across restarts. To share it, name the "
                'weights in adapter_params, as in {"revision": "2026-12-01"}'
            )
        self.uncached = Uncached(logger)
        self._model = model
        self._first_model_name: str | None = None
        self._lock = threading.Lock()
        self._is_private = revision is None
        self._fields: dict[str, Any] = {
            "revision": revision,
            "block_size": chunk_size,
            "engine": f"lmcache {LMCACHE.version}",
        }
        self._last_seen: Layout | None = None
        self.weights_may_have_changed()

    def weights_may_have_changed(self) -> None:
        """Start a new scope, unless a revision vouches for the weights."""
        if self._is_private:
            self._fields["revision"] = f"private-{secrets.token_hex(16)}"

    def of_objects(
        self, keys: Sequence[Any], objects: Sequence[Any], *, storing: bool = False
    ) -> list[Row]:
        layouts = [_layout_of(each.metadata) for each in objects]
        self._last_seen = layouts[-1] if layouts else self._last_seen
        return self._rows(keys, layouts, storing)

    def of_lookup(self, keys: Sequence[Any], descriptions: Mapping[int, Any]) -> list[Row]:
        # `lmcache bench` describes no layout. A wrong guess is safe: loads go by their buffers.
        known = {
            group: _layout(each.shapes, each.dtypes)
            for group, each in descriptions.items()
            if each.shapes
        }
        layouts = [known.get(key.object_group_id, self._last_seen) for key in keys]
        return self._rows(keys, layouts, storing=False)

    def _rows(
        self, keys: Sequence[Any], layouts: Sequence[Layout | None], storing: bool
    ) -> list[Row]:
        """Keys that must stay uncached are in no row."""
        rows: dict[object, Row] = {}
        reasons = set()
        for position, (key, layout) in enumerate(zip(keys, layouts, strict=True)):
            if reason := self._fault_of(key, storing):
                reasons.add(reason)
            elif layout is not None:
                owner = _owner(key)
                if (row := rows.get(name := (key.model_name, layout, owner))) is None:
                    row = rows[name] = Row(self._scope(key, layout), [], [])
                row.positions.append(position)
                row.digests.append(row.scope.key_digest(json.dumps([*owner, key.chunk_hash.hex()])))
        for reason in reasons:
            self.uncached.note(*reason)
        return list(rows.values())

    def _scope(self, key: Any, layout: Layout) -> Scope:
        return Scope(
            model=self._model or key.model_name,
            dtype=layout.dtypes,
            layout=layout.shapes,
            # The daemon takes a scope without this field for one that hides its salts.
            salt=fingerprint(key.cache_salt) if key.cache_salt else "",
            **self._fields,
        )

    def _fault_of(self, key: Any, storing: bool) -> tuple[str, str] | None:
        for name, value in key.extra_attributes.items():
            if name == _OPT_OUT:
                if value and storing:
                    return "opt_out", f"the request set {_OPT_OUT}"
            elif name not in HARMLESS_OPTIONS and value is not None:
                return name, "this option of a request is not known to be safe with stored KV"
        if self._model:
            with self._lock:
                self._first_model_name = self._first_model_name or key.model_name
            if key.model_name != self._first_model_name:
                return "second_model", "the setting `model` names one, and the server has another"
        return None


def _owner(key: Any) -> tuple[object, ...]:
    """The rank, object group and salt, and whatever a later release adds to a key's identity."""
    names = (field.name for field in dataclasses.fields(key.identity))
    return tuple(
        getattr(key.identity, name) for name in names if name not in ("chunk_hash", "model_name")
    )


def _layout_of(metadata: Any) -> Layout:
    return _layout(metadata.shapes or [metadata.shape], metadata.dtypes or [metadata.dtype])


def _layout(shapes: Iterable[Iterable[int]], dtypes: Iterable[object]) -> Layout:
    return Layout(
        " ".join("x".join(map(str, shape)) for shape in shapes),
        " ".join(str(dtype).removeprefix("torch.") for dtype in dtypes),
    )
