"""How much of a prompt is cached, and why no more is."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import attrs

from kvcached.address import Scope, with_salt
from kvcached.client.arguments import batches
from kvcached.cluster.kinds import ANY
from kvcached.tools.control import Control
from kvcached.wire import local
from kvcached.wire.selector import fingerprint_of

_REQUIRED = {"model", "dtype", "block_size"}
# A request that does not give one of these has none.
_OF_A_REQUEST = ("salt", "adapter")
_READABLE = ("ram", "ssd", "remote")
_MAX_OTHERS = 3


@attrs.frozen
class Coverage:
    """A prompt under one scope."""

    scope: dict[str, str]
    blocks: int
    cached_blocks: int
    cached_tokens: int
    tiers: dict[str, int]
    """Where a read would take the cached blocks from."""
    nodes: dict[str, int]
    """The leading blocks that each node holds by itself, on its GPUs too."""
    first_missing: str | None
    loss: dict[str, Any] | None
    """Why and when this node lost that block, or None if it does not know it."""
    is_missing_on_gpu: bool
    stranded_blocks: int
    """Held past the first missing block, where no read gets to."""
    differences: dict[str, dict[str, str | None]]


@attrs.frozen
class Finding:
    tokens: int
    asked: Coverage | None
    """None if the fields were too few for a scope, and fit none that is held."""
    others: list[Coverage]
    """Other scopes that hold more of the prompt, or else the one that is most alike."""


def look_up(daemon: Control, fields: dict[str, str], tokens: Sequence[int], layer: int) -> Finding:
    """With too few fields for a scope, the nearest known scope that has them stands in."""
    spellings = _spellings(fields)
    held: list[Scope] = []
    lost: list[Scope] = []
    for each in spellings:
        reply = daemon.ask(local.FindScopes(each, list(tokens[: local.MAX_SAMPLE_TOKENS]), layer))
        held = list(dict.fromkeys([*held, *map(Scope.unpack, reply["scopes"])]))
        lost += map(Scope.unpack, reply.get("lost_scopes", ()))
    surveyed: dict[Scope, Coverage] = {}

    def cover(each: Scope) -> Coverage:
        if each not in surveyed:
            surveyed[each] = _cover(daemon, each, tokens, layer)
        return surveyed[each]

    if fields.keys() >= _REQUIRED:
        fitting = list(map(_scope, spellings))
    else:
        # A peer with many salts lists them all as one.
        vague = [each for each in held if each.fields.get("salt") == ANY]
        known = held + lost + [with_salt(each, s.get("salt")) for each in vague for s in spellings]
        fitting = [each for each in known if any(_fits(s, each) for s in spellings)]
    scope = max(
        fitting,
        key=lambda each: (cover(each).cached_tokens, bool(cover(each).loss), each in held),
        default=None,
    )
    asked = cover(scope) if scope else None
    if asked and asked.blocks and not asked.first_missing:
        return Finding(len(tokens), asked, [])
    rivals = [cover(each) for each in held if each != scope]
    others = [each for each in rivals if each.cached_tokens > (asked.cached_tokens if asked else 0)]
    if not others and scope not in held:
        others = rivals[:1]
    others = [attrs.evolve(o, differences=_differences(spellings, scope, o.scope)) for o in others]
    # Models share prompts, so the likeliest explanation is the nearest scope, not the fullest.
    others.sort(key=lambda o: ("model" in o.differences, len(o.differences), -o.cached_tokens))
    return Finding(len(tokens), asked, others[:_MAX_OTHERS])


def loss_of(daemon: Control, digest: bytes) -> dict[str, Any] | None:
    """Why and when this node lost a block, if it remembers that."""
    if daemon.welcome.revision < local.REPORTS_REVISION:
        return None
    reply = daemon.ask(local.Explain(digest))
    return reply if reply["cause"] else None


def _spellings(fields: dict[str, str]) -> list[dict[str, str]]:
    """Connectors store a fingerprint of a salt, and other programs the salt itself."""
    if salt := fields.get("salt"):
        return [fields, fields | {"salt": fingerprint_of(salt)}]
    return [fields]


def _fits(fields: Mapping[str, str], scope: Scope) -> bool:
    return not _differences([fields], None, scope.fields)


def _scope(fields: Mapping[str, Any]) -> Scope:
    return Scope(**fields)


def _cover(daemon: Control, scope: Scope, tokens: Sequence[int], layer: int) -> Coverage:
    digests = scope.digests(tokens)
    sources: list[str | None] = []
    nodes: dict[str, int] = {}
    for batch in batches(digests):
        reply = daemon.ask(local.Survey(batch, layer))
        for node_id, count in reply["nodes"].items():
            if nodes.get(node_id, 0) == len(sources):
                nodes[node_id] = len(sources) + count
        sources += reply["sources"]
    cached = [str(source) for source in takewhile(_READABLE.__contains__, sources)]
    rest = sources[len(cached) :]
    return Coverage(
        scope=dict(scope.fields),
        blocks=len(digests),
        cached_blocks=len(cached),
        cached_tokens=len(cached) * scope.block_size,
        tiers=dict(Counter(cached)),
        nodes=nodes,
        first_missing=digests[len(cached)].hex() if rest else None,
        loss=loss_of(daemon, digests[len(cached)]) if rest else None,
        is_missing_on_gpu=rest[:1] == ["gpu"],
        stranded_blocks=sum(source in _READABLE for source in rest),
        differences={},
    )


def _differences(
    spellings: Sequence[Mapping[str, str]], scope: Scope | None, held: Mapping[str, str]
) -> dict[str, dict[str, str | None]]:
    asked = {**(scope.fields if scope else {}), **spellings[0]}
    names = asked.keys() | (held.keys() if scope else {n for n in _OF_A_REQUEST if held.get(n)})
    return {
        name: {"asked": asked.get(name), "held": held.get(name)}
        for name in sorted(names)
        if held.get(name) not in [each.get(name, asked.get(name)) for each in spellings]
    }
