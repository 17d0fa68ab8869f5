"""The examples that end each `--help`."""

import argparse
import textwrap

EXAMPLES = {
    "kvcached": ["kvcached serve -c kv.toml", "kvcached top -c kv.toml", "kvcached lookup --help"],
    "cgn-kvcached": ["cgn-kvcached --config /etc/cognitora/cognitora.toml"],
    "kvcached bench": ["kvcached bench", "kvcached bench --block-kib 256 --peer gpu2 --json"],
    "kvcached check": ["kvcached check -c kv.toml"],
    "kvcached clear": [
        "kvcached clear --model org/name",
        "kvcached clear --salt team-a",
        "kvcached clear --all --cluster",
    ],
    "kvcached doctor": ["kvcached doctor -c kv.toml"],
    "kvcached drain": ["kvcached drain -c kv.toml --seconds 120"],
    "kvcached flush": ["kvcached flush -c kv.toml"],
    "kvcached fsck": ["kvcached fsck -c kv.toml", "kvcached fsck -c kv.toml --repair"],
    "kvcached lookup": [
        f"kvcached lookup {'9f2c41d07be3a856' * 4}",
        "kvcached lookup --model org/name --salt team-a --tokens-file tokenize-reply.json",
        "kvcached lookup --model org/name --dtype bfloat16 --block-size 2 --field rank=0"
        " --tokens 1,15,9,4",
    ],
    "kvcached peers": ["kvcached peers --json"],
    "kvcached pki": ["kvcached pki init ./pki"],
    "kvcached pki init": ["kvcached pki init ./pki"],
    "kvcached requests": [
        "kvcached requests --id chatcmpl-7f3a",
        "kvcached requests --cause evicted -n 100 --json",
    ],
    "kvcached serve": ["kvcached serve -c kv.toml"],
    "kvcached simulate": [
        "kvcached simulate trace.jsonl --policy lru,learned --capacity-blocks 10000,50000"
    ],
    "kvcached stats": ["kvcached stats --json"],
    "kvcached top": ["kvcached top", "kvcached top --once --interval 5"],
}


def add_examples(parser: argparse.ArgumentParser) -> None:
    """To this parser and to those of its commands."""
    if lines := EXAMPLES.get(parser.prog):
        heading = "examples:" if len(lines) > 1 else "example:"
        examples = "\n  ".join([heading, *lines])
        parser.formatter_class = argparse.RawDescriptionHelpFormatter
        parser.epilog = f"{textwrap.fill(parser.epilog or '', 78)}\n\n{examples}".lstrip()
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                add_examples(command)
