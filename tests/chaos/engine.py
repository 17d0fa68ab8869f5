"""A client process that uses every kind of call and verifies every byte that it reads.

It appends what the daemon acknowledged, and whatever went wrong, to a journal of JSON lines.
SIGUSR1 makes it hurry for a moment. SIGUSR2 makes it let go of everything and rest, or go on.
"""

import contextlib
import json
import os
import random
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from itertools import count
from queue import Empty, SimpleQueue

from kvcached import Client, FlushError, Unavailable
from tests.chaos.chains import LAYERS, SHARED_CHAINS, SHARED_MODEL, Chain, content, size_of

HURRY_SECONDS = 0.15
# `flush` and `clear` may go on for as long as the disk makes progress.
_LONG_CALL_SECONDS = 30
_LONGEST_HOLD_SECONDS = 4


class Engine:
    def __init__(self, uds, journal, name, timeout, deadline, pause):
        self._cache = Client(uds, timeout)
        self._journal = os.open(journal, os.O_WRONLY | os.O_APPEND)
        self._name, self._deadline, self._pause = name, deadline, pause
        self._models, self._numbers = count(), count()
        self._model = f"{name}/{next(self._models)}"
        self._own = []
        self._calls = {}
        self._thawed_at = self._hurry_until = 0.0
        self._thawing = threading.Lock()
        self._may_work = threading.Event()
        self._wakeups = SimpleQueue()  # Unlike an event, it is safe in nested signal handlers.
        self._may_work.set()
        self._working = Counter()

    def run(self):
        """The main thread handles signals and looks for calls that hang."""
        # Left pending, it shows before any thread resumes. A handler could run much later.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])
        signal.signal(signal.SIGUSR1, self._hurry)
        signal.signal(signal.SIGUSR2, self._rest_or_go_on)
        quick = {self._put_shared: 20, self._put_own: 12, self._get: 20, self._get_into: 20}
        quick |= {self._view: 8, self._match: 5, self._report_gpu: 2, self._prefetch: 2}
        quick |= {self._put_and_flush: 5, self._clear_own: 1, self._clear_shared: 0.1}
        for name, steps in (("quick", quick), ("slow", {self._hold_view: 1, self._put_slowly: 1})):
            threading.Thread(target=self._work, args=[name, steps], daemon=True).start()
        self._note("started")
        parent, was_resting = os.getppid(), False
        while os.getppid() == parent:
            time.sleep(0.2)
            is_resting = not self._may_work.is_set() and not self._working.total()
            if is_resting and not was_resting:
                self._note("resting")
            was_resting = is_resting
            self._look_for_hangs()

    def _last_thaw(self):
        with self._thawing:
            if signal.sigtimedwait([signal.SIGCONT], 0):
                self._thawed_at = time.monotonic()
            return self._thawed_at

    def _hurry(self, *_):
        self._hurry_until = time.monotonic() + HURRY_SECONDS
        self._wakeups.put(None)

    def _rest_or_go_on(self, *_):
        if self._may_work.is_set():
            self._may_work.clear()
            self._wakeups.put(None)
        else:
            self._may_work.set()

    def _work(self, name, steps):
        rng = random.Random(f"{self._name}/{name}")
        while self._may_work.wait():
            self._working[name] = 1
            try:
                if self._may_work.is_set():
                    rng.choices(list(steps), list(steps.values()))[0](rng)
            except Unavailable:
                self._note("count", unavailable=1)
                time.sleep(rng.uniform(0.05, 0.4))
            except FlushError:
                self._note("count", refused_flushes=1)
            except Exception:
                self._note("broken", what=f"unexpected error: {traceback.format_exc()}")
            self._working[name] = 0
            if name == "slow":
                time.sleep(rng.uniform(0, 4 * self._pause))
            elif time.monotonic() > self._hurry_until:
                with contextlib.suppress(Empty):
                    self._wakeups.get(timeout=rng.uniform(0, 2 * self._pause))

    def _put_shared(self, rng):
        self._put(Chain.named(SHARED_MODEL, rng.randrange(SHARED_CHAINS)))

    def _put_own(self, rng):
        """Nobody else knows these chains and each is put once, so the journal has their history."""
        number = next(self._numbers)
        chain = Chain.named(self._model, number)
        held = self._put(chain)
        self._note("committed", model=self._model, number=number, held=held)
        self._own = [*self._own[-30:], chain]
        return number, chain.digests[:held]

    def _put(self, chain):
        blocks = chain.blocks()
        with self._timed("put"):
            return self._cache.put(chain.scope, chain.digests, blocks, LAYERS)

    def _put_and_flush(self, rng):
        number, digests = self._put_own(rng)
        with self._timed("flush", _LONG_CALL_SECONDS):
            self._cache.flush()
        # Puts may have dropped a block before the flush began; it is then nowhere.
        with self._timed("locate"):
            tiers = self._cache.locate(digests)
        kept = [position for position, tier in enumerate(tiers) if tier]
        self._note("flushed", model=self._model, number=number, positions=kept)

    def _clear_own(self, rng):
        model, self._model = self._model, f"{self._name}/{next(self._models)}"
        self._own = []
        self._note("clearing", model=model)
        with self._timed("clear", _LONG_CALL_SECONDS):
            self._cache.clear(model)
        self._note("cleared", model=model)

    def _clear_shared(self, rng):
        with self._timed("clear", _LONG_CALL_SECONDS):
            self._cache.clear(SHARED_MODEL)

    def _get(self, rng):
        digests, layer = self._pick(rng)
        with self._timed("get"):
            blocks = self._cache.get(digests, layer)
        self._verify("get", digests, layer, blocks)

    def _get_into(self, rng):
        digests, layer = self._pick(rng)
        buffers = [bytearray(size_of(d) // (1 if layer is None else LAYERS)) for d in digests]
        with self._timed("get_into"):
            found = self._cache.get_into(digests, buffers, layer)
        self._verify("get_into", digests, layer, buffers[:found])

    def _view(self, rng, seconds=0):
        digests, layer = self._pick(rng)
        with contextlib.ExitStack() as stack:
            with self._timed("view"):
                views = stack.enter_context(self._cache.view(digests, layer))
            if views:
                self._linger(seconds)
            self._verify("view", digests, layer, [bytes(view) for view in views])

    def _hold_view(self, rng):
        self._view(rng, rng.uniform(0, _LONGEST_HOLD_SECONDS))

    def _put_slowly(self, rng):
        """The copy may land after its daemon has died, in an arena that a successor has taken."""
        chain = Chain.named(SHARED_MODEL, rng.randrange(SHARED_CHAINS))
        sizes = [size_of(digest) for digest in chain.digests]
        with contextlib.ExitStack() as stack:
            with self._timed("reserve"):
                room = stack.enter_context(self._cache.reserve(*chain, sizes, LAYERS))
            self._linger(rng.uniform(0, _LONGEST_HOLD_SECONDS))
            for digest, buffer in zip(chain.digests, room.buffers, strict=False):
                if buffer is not None:
                    buffer[:] = content(digest)
            with self._timed("commit"):
                room.commit()

    def _match(self, rng):
        with self._timed("match"):
            self._cache.match(self._pick(rng)[0])

    def _prefetch(self, rng):
        with self._timed("prefetch"):
            self._cache.prefetch(self._pick(rng)[0])

    def _report_gpu(self, rng):
        digests = Chain.named("gpu", rng.randrange(8)).digests
        with self._timed("report_gpu"):
            rng.choice([self._cache.report_gpu, self._cache.drop_gpu])(digests)

    def _pick(self, rng):
        own = self._own
        shared = Chain.named(SHARED_MODEL, rng.randrange(SHARED_CHAINS))
        chain = rng.choice(own) if own and rng.random() < 0.3 else shared
        return chain.digests, rng.choice([None, None, rng.randrange(LAYERS)])

    def _linger(self, seconds):
        end = time.monotonic() + seconds
        while self._may_work.is_set() and (left := end - time.monotonic()) > 0:
            time.sleep(min(left, 0.5))

    def _verify(self, call, digests, layer, blocks):
        found = [pair for pair in zip(digests, blocks, strict=False) if pair[1] is not None]
        for digest, block in found:
            if block != content(digest, layer):
                self._note("broken", what=f"wrong bytes: {call} of {digest.hex()}, layer {layer}")
        self._note("count", blocks_read=len(found), bytes_read=sum(len(b) for _, b in found))

    @contextlib.contextmanager
    def _timed(self, name, deadline=None):
        self._last_thaw()  # So that an earlier freeze does not excuse this call.
        call = name, time.monotonic(), deadline or self._deadline
        self._calls[threading.get_ident()] = call
        try:
            yield
        finally:
            took = time.monotonic() - call[1]
            self._calls.pop(threading.get_ident(), None)
            if self._last_thaw() < call[1]:
                self._note("call", name=name, seconds=round(took, 3), deadline=call[2])

    def _look_for_hangs(self):
        for thread, (name, started, deadline) in list(self._calls.items()):
            if time.monotonic() - max(started, self._last_thaw()) > 2 * deadline:
                self._calls.pop(thread, None)
                stack = "".join(traceback.format_stack(sys._current_frames()[thread]))
                self._note("broken", what=f"hang: {name} is still in\n{stack}")

    def _note(self, kind, **details):
        os.write(self._journal, f"{json.dumps([kind, details])}\n".encode())


if __name__ == "__main__":
    Engine(**json.loads(sys.argv[1])).run()
