"""The service `kvcached.v1.Router`."""

from collections.abc import Mapping

import attrs
import trio

from kvcached.address import DIGEST_BYTES, Scope
from kvcached.cluster.prefixes import PrefixSearch
from kvcached.errors import InvalidRequest
from kvcached.proto import router_pb2 as pb
from kvcached.services.api.grpc.rpc import Caller, GRPCError, Method, Status, bind
from kvcached.services.api.grpc.watch import Watchers
from kvcached.services.cache import Cache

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
        scopes = await self._scopes(request.model, request.fields)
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
        for scope in await self._scopes(request.model, request.fields) if by_tokens else ():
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

    async def _scopes(self, model: str, fields: Mapping[str, str]) -> list[Scope]:
        local = [scope for scope, _ in self.cache.catalog.scopes if scope.model == model]
        wanted, selected = dict(fields).items(), set()
        for scopes in (local, self.cache.cluster.directory.scopes(model)):
            for count, scope in enumerate(scopes, 1):
                if wanted <= scope.fields.items():
                    selected.add(scope)
                if len(selected) > MAX_SCOPES:
                    problem = f"{model!r} has over {MAX_SCOPES} scopes: narrow them with `fields`"
                    raise GRPCError(Status.RESOURCE_EXHAUSTED, problem)
                if not count % _SCOPES_PER_STEP:
                    await trio.lowlevel.checkpoint()
        return sorted(selected, key=Scope.pack)


def _as_message(scope: Scope) -> pb.Scope:
    return pb.Scope(root=scope.root, fields=scope.fields)
