"""Takes the README's picture of the status page, under made-up traffic on two local nodes."""

import random
import sys
import time

from kvcached import Client, Scope
from tests.admin.browser import open_browser
from tests.support import Daemon, wait_until

BLOCK = bytes(32 << 10)
TALKS = 120
SECONDS = 60


def serve(cache: Client, name: str, scope: Scope, tokens: list[int]) -> None:
    """What a connector does for one request."""
    began, digests = time.monotonic(), scope.digests(tokens)
    held = digests[: cache.match(digests)]
    loaded = cache.get_into(held, [bytearray(BLOCK)] * len(held))
    cache.report_request(
        name,
        [(scope, digests)],
        tokens=len(tokens),
        matched_tokens=len(held) * scope.block_size,
        loaded_tokens=loaded * scope.block_size,
        looked_up_at=began,
        prefill_tokens_per_sec=8000,
        token_ids=tokens,
    )
    cache.put(scope, digests, [BLOCK] * len(digests))


def main() -> None:
    pick = random.Random(0)
    with (
        Daemon(ram_gib=1 / 64, ssd_gib=0, cluster={"node_id": "node-b"}) as peer,
        Daemon(
            ram_gib=1 / 64,
            ssd_gib=1 / 24,
            cluster={"node_id": "node-a", "peers": [peer.quic_listen]},
        ) as daemon,
        open_browser(1280, 863) as browser,
    ):
        engines = [daemon.client(engine=f"vllm-{number}") for number in range(2)]
        there, turns = peer.client(engine="vllm-2"), [4] * TALKS
        end = time.monotonic() + SECONDS
        while time.monotonic() < end:
            talk = int(TALKS * pick.random() ** 2)
            turns[talk] += 1
            is_code = talk % 3 == 0
            scope = Scope(
                model="example/code" if is_code else "example/chat",
                dtype="float16" if pick.random() < 0.02 else "bfloat16",
                block_size=256,
            )
            cache = there if pick.random() < 0.1 else engines[is_code]
            name = f"chatcmpl-{pick.randbytes(4).hex()}"
            serve(cache, name, scope, [talk] * 256 * 2 * turns[talk])
            time.sleep(0.04)
        browser.get(f"http://{daemon.admin_listen}/")
        wait_until(lambda: browser.find_element("id", "state").text == "ready", "the page")
        browser.save_screenshot(sys.argv[1])


if __name__ == "__main__":
    main()
