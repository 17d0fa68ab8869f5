"""The service `kvcached.v1.Router`."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

import attrs
import trio

from kvcached.address import DIGEST_BYTES, Scope, with_salt
from kvcached.cluster.kinds import ANY
from kvcached.cluster.prefixes import PrefixSearch
from kvcached.errors import InvalidRequest
from kvcached.proto import router_pb2 as pb
from kvcached.services.api.grpc.rpc import Caller, GRPCError, Method, Status, bind
from kvcached.services.api.grpc.watch import Watchers
from kvcached.services.cache import Cache
from kvcached.wire.selector import fingerprint_of

MAX_SCOPES = 1024
"""That one request may select."""
_SCOPES_PER_STEP = 64


def router_methods(cache: Cache) -> list[Method]:
    router = _Router(cache)
    return bind(
        "kvcached.v1.Router",
        ListScopes=router.list_scopes,
        MatchPrefix=router.match_prefix,
        Watch=Watchers(cache, cache.cluster.node_id).watch,
    )


@attrs.frozen
class _Router:
    cache: Cache

    async def list_scopes(
        self, request: pb.ListScopesRequest, caller: Caller
    ) -> pb.ListScopesResponse:
        if not request.model:
            raise InvalidRequest("model is empty: give the name that the engines' scopes have")
        model, fields = request.model, dict(request.fields)
        local = [scope for scope, _ in self.cache.catalog.scopes if scope.model == model]
        scopes = await _select([local, self.cache.cluster.directory.scopes(model)], fields)
        if scopes is None and "salt" not in fields:
            unsalted = await self._unsalted(model, fields)
            scopes = unsalted and _salted(unsalted, [ANY])
        if scopes is None:
            raise _too_many(model)
        return pb.ListScopesResponse(scopes=map(_as_message, scopes))

    async def match_prefix(
        self, request: pb.MatchPrefixRequest, caller: Caller
    ) -> pb.MatchPrefixResponse:
        by_tokens = request.model or request.token_ids or request.fields
        if by_tokens and (request.digests or not request.model):
            raise InvalidRequest("give either digests, or a model with token_ids")
        for length in set(map(len, request.digests)) - {DIGEST_BYTES}:
            raise InvalidRequest(f"a digest has {DIGEST_BYTES} bytes, not {length}")
        peers = self.cache.cluster.peers.answering()
        search = PrefixSearch(self.cache.cluster.node_id, self.cache.catalog, peers, request.layer)
        matches = [
            pb.PrefixMatch(**attrs.asdict(prefix))
            for prefix in await search.of_digests(request.digests)
        ]
        for scope in await self._candidates(request.model, request.fields) if by_tokens else ():
            matches += [
                pb.PrefixMatch(
                    **attrs.asdict(prefix),
                    scope=_as_message(scope),
                    tokens=prefix.blocks * scope.block_size,
                )
                for prefix in await search.of_tokens(scope, request.token_ids)
            ]
        matches.sort(key=lambda m: (-m.tokens, -m.blocks, -m.gpu_blocks, -m.ram_blocks))
        return pb.MatchPrefixResponse(matches=matches)

    async def _candidates(self, model: str, fields: Mapping[str, str]) -> list[Scope]:
        """The scopes that an engine could use for a request with these fields."""
        wanted = {"adapter": "", **fields}
        salt = wanted.pop("salt", "")
        if (unsalted := await self._unsalted(model, wanted)) is None:
            raise _too_many(model)
        return _salted(unsalted, [fingerprint_of(salt), salt] if salt else [None, ""])

    async def _unsalted(self, model: str, fields: Mapping[str, str]) -> list[Scope] | None:
        indexes = self.cache.catalog.scopes.unsalted, self.cache.cluster.directory.unsalted
        return await _select([index.of(model) for index in indexes], fields)


async def _select(
    sources: Iterable[Iterable[Scope]], fields: Mapping[str, str]
) -> list[Scope] | None:
    """Those that have all of `fields`, or None if they are too many."""
    selected = set()
    for scopes in sources:
        for count, scope in enumerate(scopes, 1):
            if all(_has(scope.fields, name, value) for name, value in fields.items()):
                selected.add(scope)
            if len(selected) > MAX_SCOPES:
                return None
            if not count % _SCOPES_PER_STEP:
                await trio.lowlevel.checkpoint()
    return sorted(selected, key=Scope.pack)


def _has(fields: Mapping[str, str], name: str, value: str) -> bool:
    """Connectors keep a hash of the salt and of the adapter, which a router does not have."""
    if name == "salt":
        return fields.get(name, "") in (value, fingerprint_of(value))
    if name == "adapter":
        return value in (fields.get(name, ""), fields.get("adapter_name"))
    return fields.get(name) == value


def _salted(scopes: list[Scope], salts: list[str | None]) -> list[Scope]:
    found = []
    for scope in scopes:
        for salt in salts:
            with suppress(InvalidRequest):  # A raw salt may be too long for any scope.
                found.append(with_salt(scope, salt))
    return found


def _too_many(model: str) -> GRPCError:
    problem = f"{model!r} has over {MAX_SCOPES} scopes: narrow them with `fields`"
    return GRPCError(Status.RESOURCE_EXHAUSTED, problem)


def _as_message(scope: Scope) -> pb.Scope:
    return pb.Scope(root=scope.root, fields=scope.fields)
