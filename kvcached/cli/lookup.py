"""Show where a digest lives, or how much of a prompt is cached and why no more is."""

import argparse
import json
import re
from typing import TYPE_CHECKING, Any

import attrs

from kvcached.address import MAX_LAYER, Address, Scope
from kvcached.cli._options import add_common_options, connect, whole
from kvcached.cli._output import print_table, say
from kvcached.errors import InvalidRequest
from kvcached.tools.causes import why
from kvcached.tools.prompts import parse_tokens, read_text
from kvcached.tools.units import counted, duration, size
from kvcached.wire.selector import ENGINES_WITH_OWN_KEYS

if TYPE_CHECKING:
    from kvcached.tools.lookup import Coverage, Finding

_PLACES = {"ram": "in RAM", "ssd": "on the SSD", "remote": "on peers"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It counts as no use, hit or miss. Without --dtype or --block-size, the held scope that "
        "has the given fields and most of the prompt is used. Without --salt, one with no salt is."
    )
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("digest", nargs="?", metavar="DIGEST", help="64 hex digits, or DIGEST:LAYER")
    what.add_argument("--tokens", metavar="IDS", help="token ids, between commas or spaces")
    what.add_argument(
        "--tokens-file", metavar="FILE", help="the same, or the reply of /tokenize; - for stdin"
    )
    add = parser.add_argument
    add("--model", help="the scope's model")
    add("--salt", help="the request's cache_salt, as it was sent")
    add("--tenant", help="the scope's tenant")
    add("--dtype", help="the scope's dtype")
    add("--block-size", type=whole(1, 10**9 - 1), metavar="N", help="the scope's tokens a block")
    add("--field", type=_field, action="append", metavar="NAME=VALUE", help="any other; repeatable")
    add("--layer", type=whole(0, MAX_LAYER), metavar="N", help="default: 0, or any for a digest")
    add_common_options(parser)


def run(args: argparse.Namespace) -> int:
    named = {"model": args.model, "dtype": args.dtype, "block_size": args.block_size}
    named |= {"salt": args.salt, "tenant": args.tenant}
    fields = dict(args.field or ()) | {k: str(v) for k, v in named.items() if v is not None}
    if args.digest is None:
        _look_up_prompt(args, fields)
    elif fields:
        raise InvalidRequest("a digest already names its scope: leave out the scope's options")
    else:
        _look_up_digest(args)
    return 0


def _look_up_digest(args: argparse.Namespace) -> None:
    from kvcached.tools.lookup import loss_of
    from kvcached.wire import local

    digest, layer = _address(args.digest)
    layer = args.layer if layer is None else layer
    with connect(args) as daemon:
        places = daemon.ask(local.Describe(digest))["places"]
        loss = None if places else loss_of(daemon, digest)
    if layer is not None:
        places = [place for place in places if 0 <= layer - place["layer"] < place["layers"]]
    if args.json:
        print(json.dumps({"digest": digest.hex(), "layer": layer, "places": places, "loss": loss}))
    elif places:
        print_table([("node", "tier", "layers", "size", "idle", "scope"), *map(_cells, places)])
    else:
        what = "it" if layer is None else f"its layer {layer}"
        say(f"Neither this node nor a peer that answers holds {what}.")
        if loss:
            say(f"It was {why(loss)}.")


def _cells(place: dict[str, Any]) -> tuple[str, ...]:
    first, last = place["layer"], place["layer"] + place["layers"] - 1
    return (
        place["node_id"] + (" (here)" if place["is_local"] else ""),
        "+".join(place["tiers"]).upper(),
        f"{first}-{last}" if last > first else str(first),
        size(place["size_bytes"]) if place["size_bytes"] else "-",
        duration(place["idle_seconds"]),
        _scope_text(place["scope"] or {}) or "-",
    )


def _look_up_prompt(args: argparse.Namespace, fields: dict[str, str]) -> None:
    from kvcached.tools.lookup import look_up

    padded: dict[str, Any] = {"model": "", "dtype": "", "block_size": 1, **fields}
    Scope(**padded)  # Refuses what no scope can hold.
    tokens = parse_tokens(args.tokens if args.tokens_file is None else read_text(args.tokens_file))
    with connect(args) as daemon:
        finding = look_up(daemon, fields, tokens, args.layer or 0)
    if args.json:
        print(json.dumps(attrs.asdict(finding)))
    else:
        _explain(finding)


def _explain(finding: "Finding") -> None:
    if asked := finding.asked:
        _describe(asked, finding.tokens)
    else:
        say("Nothing is cached under a scope with these fields.")
        say("This node has no record of losing this prompt there since the daemon started.")
    for other in finding.others:
        if other.cached_tokens:
            say(f"{counted(other.cached_tokens, 'token')} of it are cached in another scope:")
        else:
            say("The nearest scope that is held lacks this prompt too. It differs in:")
        for name, values in other.differences.items():
            held, wanted = (
                "not set" if values[k] is None else repr(values[k]) for k in ("held", "asked")
            )
            say(f"  {name}: {held} there, {wanted} in yours")


def _describe(asked: "Coverage", tokens: int) -> None:
    places = ", ".join(f"{count:,} {_PLACES[tier]}" for tier, count in asked.tiers.items())
    say(f"Scope: {_scope_text(asked.scope)}")
    say(
        f"Cached: {asked.cached_tokens:,} of {counted(tokens, 'token')}, in "
        f"{asked.cached_blocks:,} of {counted(asked.blocks, 'full block')}"
        + (f" ({places})" if places else "")
    )
    if asked.nodes:
        leaders = sorted(asked.nodes.items(), key=lambda node: -node[1])[:10]
        say(f"Leading blocks by node: {', '.join(f'{name} {n:,}' for name, n in leaders)}")
    if not asked.blocks:
        say(f"Only full blocks are cached, and one takes {asked.scope['block_size']} tokens.")
    if asked.first_missing:
        say(f"First missing: block {asked.cached_blocks}, {asked.first_missing}")
    if asked.loss:
        say(f"That block was {why(asked.loss)}.")
    elif asked.scope.get("engine", "").startswith(ENGINES_WITH_OWN_KEYS):
        say("This engine names blocks by its own keys, not by tokens: see `kvcached requests`.")
    elif asked.first_missing and not asked.is_missing_on_gpu:
        say("It was never seen: this node has no record of losing it since the daemon started.")
    if asked.is_missing_on_gpu:
        say("An engine has that block on its GPU, and has not stored it.")
    if asked.stranded_blocks:
        say(f"Held past it, where no read gets to: {counted(asked.stranded_blocks, 'block')}")


def _scope_text(fields: dict[str, str]) -> str:
    names = sorted(fields, key=lambda name: name != "model")
    return " ".join(f"{name}={fields[name]}" for name in names)


def _address(text: str) -> tuple[bytes, int | None]:
    found = re.fullmatch(
        r"(?:0x)?([0-9a-f]{64})(?:([0-9a-f]{8})|:([0-9]{1,10}))?", text.strip().lower()
    )
    if not found:
        raise InvalidRequest(f"{text[:80]!r} is no digest: give 64 hex digits, or DIGEST:LAYER")
    if found[2]:
        return Address.unpack(bytes.fromhex(found[1] + found[2]))
    return bytes.fromhex(found[1]), int(found[3]) if found[3] else None


def _field(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value
