"""A subscriber to vLLM's KV events, which keeps what a router would."""

import contextlib
import tempfile
import time

import msgspec
import zmq
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, KVEventBatch

from tests.support import wait_until


class Subscriber(contextlib.AbstractContextManager):
    """Give an engine `config`, and call `join` once it runs. They meet on a Unix socket."""

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="kvc-", dir="/tmp")
        endpoint = f"ipc://{self._folder.name}/events"
        self.config = KVEventsConfig(enable_kv_cache_events=True, endpoint=endpoint)
        self._socket = zmq.Context.instance().socket(zmq.SUB)
        self._socket.subscribe(b"")
        self._socket.connect(endpoint)
        self._held = {"GPU": set(), "CPU": set(), "STORAGE": set()}
        self._batches = 0
        self.described = {medium: {} for medium in self._held}
        """By medium, and by group and hash, what the events have said of each block."""

    def __exit__(self, *_):
        self._socket.close(linger=0)
        self._folder.cleanup()

    def join(self, engine):
        """A publisher drops what it sends before a subscription has reached it."""

        def is_heard():
            engine.scheduler.kv_event_publisher.publish(KVEventBatch(time.time(), []))
            self._receive()
            return self._batches

        wait_until(is_heard, "the subscription")

    def held(self, medium):
        """The groups and hashes of the blocks that are there now."""
        self._receive()
        return set(self._held[medium])

    def expect(self, **by_medium):
        wait_until(lambda: all(self.held(m) == each for m, each in by_medium.items()), "events")

    def _receive(self):
        while self._socket.poll(0):
            self._batches += 1
            payload = self._socket.recv_multipart()[2]
            for event in msgspec.msgpack.decode(payload, type=KVEventBatch).events:
                self._apply(event)

    def _apply(self, event):
        if isinstance(event, AllBlocksCleared):
            for blocks in self._held.values():
                blocks.clear()
            return
        blocks = [(event.group_idx, each) for each in event.block_hashes]
        if isinstance(event, BlockRemoved):
            self._held[event.medium].difference_update(blocks)
            return
        self._held[event.medium].update(blocks)
        size = event.block_size
        if len(event.token_ids) != size * len(blocks):
            # vLLM itself leaves out the hashes, but not the tokens, of blocks before a window.
            assert event.medium == "GPU"
            return
        parents = [event.parent_block_hash, *event.block_hashes]
        for at, block in enumerate(blocks):
            self.described[event.medium][block] = {
                "tokens": event.token_ids[at * size : (at + 1) * size],
                "parent": parents[at],
                "adapter": (event.lora_id, event.lora_name),
                "keys": event.extra_keys[at],
                "kind": (event.kv_cache_spec_kind, event.kv_cache_spec_sliding_window),
            }
