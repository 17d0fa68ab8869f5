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
from kvcached.connectors._shared.settings import Settings
from kvcached.connectors._shared.uncached import Uncached
from kvcached.connectors.lmcache import _watch
from kvcached.connectors.lmcache._fit import LMCACHE

logger = logging.getLogger(__name__)

ENGINE_TOKENS_OPTION = "lmcache.hint.engine_computed_tokens"
# What a request may set in `kv_transfer_params`. They say how much to load or store, and not what.
HARMLESS_OPTIONS = (ENGINE_TOKENS_OPTION, "lmcache.max_offload_tokens", "lmcache.skip_load")
_OPT_OUT = "lmcache.skip_save"


class Layout(NamedTuple):
    shapes: str
    dtypes: str


class Row(NamedTuple):
    """The keys of one task that differ only in their chunk. They come in the tokens' order."""

    scope: Scope
    positions: list[int]
    digests: list[bytes]
    names: list[str]
    """What each digest was made from."""


class Run(NamedTuple):
    """Chunks of a row that follow each other, and the block that the first one needs."""

    scope: Scope
    positions: list[int]
    digests: list[bytes]
    parent: bytes | None


class _Window(NamedTuple):
    """An object group of which a prefix needs only the last chunks."""

    chunks: int
    full_group: int | None
    """The model's first group with full attention, if it has one."""
    full_layout: Layout | None


class Names:
    """Thread-safe."""

    def __init__(self, settings: Settings, chunk_size: int) -> None:
        revision = settings.revision
        if revision is None:
            logger.warning(
                "LMCache's keys do not identify a model's weights, so kvcached shares this "
                "server's KV with no other and not across restarts. To share it, name the "
                'weights in adapter_params, as in {"revision": "2026-12-01"}'
            )
        self.uncached = Uncached(logger)
        self._model = settings.model
        self._first_model_name: str | None = None
        self._lock = threading.Lock()
        self._is_private = revision is None
        self._fields: dict[str, Any] = {
            "revision": revision,
            "block_size": chunk_size,
            "engine": f"lmcache {LMCACHE.version}",
        }
        if settings.tenant:
            self._fields["tenant"] = settings.tenant
        self._last_seen: Layout | None = None
        self._windows: dict[tuple[str, int, int], _Window] = {}
        self.weights_may_have_changed()

    def weights_may_have_changed(self) -> None:
        """Start a new scope, unless a revision vouches for the weights."""
        if self._is_private:
            self._fields["revision"] = f"private-{secrets.token_hex(16)}"

    def learn_windows(self, groups: Sequence[Any]) -> None:
        """From the rows of a lookup, which say how many chunks each needs."""
        full = next((group for group in groups if group.sliding_window_size < 0), None)
        layout = full and _layout(full.layout_desc.shapes, full.layout_desc.dtypes)
        for group in groups:
            for key in group.keys[:1]:
                if group.sliding_window_size < 0:
                    self._windows.pop(_group_of(key), None)
                else:
                    window = _Window(
                        group.sliding_window_size, full and full.object_group_id, layout
                    )
                    self._windows[_group_of(key)] = window

    def window_of(self, key: Any) -> int | None:
        """How many trailing chunks a prefix needs of this key's group, unless it needs all."""
        window = self._windows.get(_group_of(key))
        return window.chunks if window else None

    def of_store(self, keys: Sequence[Any], objects: Sequence[Any]) -> list[Run]:
        """One task can hold parts of several prompts."""
        runs: list[Run] = []
        for row in self.of_objects(keys, objects, storing=True):
            previous = None
            for position, digest in zip(row.positions, row.digests, strict=True):
                key = keys[position]
                before, window = (
                    _watch.parents.get(key.chunk_hash),
                    self._windows.get(_group_of(key)),
                )
                # A chunk that was never seen in a chain is taken to follow the one before it.
                if window or previous is None or before not in (None, previous):
                    parent = row.scope.key_digest(_name(key, before)) if before else None
                    runs.append(
                        Run(row.scope, [], [], self._anchor(key, window) if window else parent)
                    )
                runs[-1].positions.append(position)
                runs[-1].digests.append(digest)
                previous = key.chunk_hash
        return runs

    def of_request(self, groups: Sequence[Any]) -> tuple[list[Row], str]:
        """A row for each of a lookup's, or an empty one and the reason that it is not cached."""
        rows = []
        for group in groups:
            key, layout = group.keys[0], _layout(group.layout_desc.shapes, group.layout_desc.dtypes)
            if reason := self._fault_of(key, storing=False):
                return [Row(self._scope(key, layout), [], [], [])], reason[0]
            rows += self._rows(group.keys, [layout] * len(group.keys), storing=False)
        return rows, ""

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
                if (row := rows.get(name := (key.model_name, layout, _owner(key)))) is None:
                    row = rows[name] = Row(self._scope(key, layout), [], [], [])
                row.positions.append(position)
                row.names.append(_name(key, key.chunk_hash))
                row.digests.append(row.scope.key_digest(row.names[-1]))
        for reason in reasons:
            self.uncached.note(*reason)
        return list(rows.values())

    def _anchor(self, key: Any, window: _Window) -> bytes | None:
        """A window's chunk needs no earlier one, but the full attention of the same tokens."""
        if window.full_layout is None:
            return None
        full = dataclasses.replace(key, object_group_id=window.full_group)
        return self._scope(full, window.full_layout).key_digest(_name(full, key.chunk_hash))

    def _scope(self, key: Any, layout: Layout) -> Scope:
        return Scope(
            model=self._model or key.model_name,
            dtype=layout.dtypes,
            layout=layout.shapes,
            # The daemon takes a scope without this field for one that hides its salts.
            salt=fingerprint(key.cache_salt) if key.cache_salt else "",
            **self._fields | ({"blended": True} if _watch.blends else {}),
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


def _name(key: Any, chunk_hash: bytes) -> str:
    return json.dumps([*_owner(key), chunk_hash.hex()])


def _group_of(key: Any) -> tuple[str, int, int]:
    return key.model_name, key.kv_rank, key.object_group_id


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
