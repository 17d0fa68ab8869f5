"""The scheduler's choice of the blocks to save, as steps fill them.

Every block of full attention is saved. A window or a state is saved only at the lengths where a
later request is likely to go on: those at which vLLM's own cache keeps one, and the request's end.
Each hangs on the full-attention block at that length, so that the daemon evicts it first.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kvcached.connectors._shared.link import Link
from kvcached.connectors.vllm import _internals
from kvcached.connectors.vllm._chains import Chains
from kvcached.connectors.vllm._events import Events
from kvcached.connectors.vllm._groups import Group, Kind
from kvcached.connectors.vllm._messages import Save, Step, Stream
from kvcached.connectors.vllm._provenance import Provenance
from kvcached.connectors.vllm._request import State, Tracked
from kvcached.connectors.vllm._residency import Residency
from kvcached.connectors.vllm._streams import Streams

LAST_WINDOW_STEPS = 4
"""For how many steps an ended request keeps the pages of its last window. vLLM would reuse them at
once, and the next step would then wait for their copy."""


class Saves:
    """Offers each block once, as soon as its tokens and its origin are known."""

    def __init__(
        self,
        config: Any,
        streams: Streams,
        engine: _internals.Scheduler,
        link: Link,
        residency: Residency,
        provenance: Provenance,
        events: Events,
    ) -> None:
        self.skipped_blocks = 0
        """Not offered, because the daemon was away."""
        self._may_save = config.kv_transfer_config.is_kv_producer
        self._streams = streams
        groups = streams.groups.values()
        self._full = [each for each in groups if each.kind is Kind.FULL]
        self._windows = [each for each in groups if each.kind in (Kind.WINDOW, Kind.CHUNKED)]
        self._states = [each for each in groups if each.kind is Kind.STATE]
        self._engine = engine
        self._link = link
        self._residency = residency
        self._provenance = provenance
        self._events = events
        self._savers = itertools.count()
        # These have a full page with no digest yet. With asynchronous scheduling, a step is planned
        # before the token that it computes has been sampled.
        self._behind: dict[Tracked, None] = {}
        # vLLM caches the last state of a request only as it frees its pages.
        self._ended: list[Tracked] = []
        self._held: deque[tuple[int, list[int]]] = deque()

    def plan(
        self,
        step: Step,
        filling: Mapping[Tracked, int],
        states: Mapping[Tracked, Sequence[tuple[int, int, int]]],
    ) -> None:
        """`filling` has the requests that may fill a page in this step, with their new tokens.

        `states` has the group, page and length of each state that is complete after this step.
        """
        behind, ended, self._behind, self._ended = self._behind, self._ended, {}, []
        for tracked in ended:
            step.saves_before += self._offer_states(tracked)
        for tracked in behind:
            step.saves_before += self._offer(tracked, tracked.request.num_computed_tokens)
        for tracked in {**filling, **states}:
            for group, page, tokens in states.get(tracked, ()):
                self._note_state(tracked, group, page, tokens)
            computed = tracked.request.num_computed_tokens + filling.get(tracked, 0)
            step.saves_after += self._offer(tracked, computed)
        while self._held and (step.is_idle or self._held[0][0] <= step.number):
            self._engine.release(self._held.popleft()[1])

    def finish(self, step: Step, tracked: Tracked) -> None:
        """Add what is left of a request that has ended to the coming step."""
        request = tracked.request
        computed = min(request.num_computed_tokens, request.num_tokens - 1)
        saves = self._offer(tracked, computed, is_last=True)
        step.saves_before += saves
        self._behind.pop(tracked, None)
        windows = [each for each in saves if self._streams.group(each.stream) in self._windows]
        if pages := list({page: None for save in windows for page in save.pages}):
            self._engine.hold(pages)
            self._held.append((step.number + LAST_WINDOW_STEPS, pages))
        if self._states:
            processed = request.num_computed_tokens - request.num_in_flight_tokens
            self._note_states_in_table(tracked, self._streams.aligned(min(processed, computed)))
            self._ended.append(tracked)

    def release_pages(self) -> None:
        while self._held:
            self._engine.release(self._held.popleft()[1])

    def _chains(self, tracked: Tracked) -> Chains | None:
        """The request's digests, if they name what it has computed."""
        found, origin = tracked.found, tracked.run.origin
        if found is None or origin is None or not self._provenance.trusts(origin):
            return None
        return found.chains if found.adapter == origin.adapter else None

    def _offer(self, tracked: Tracked, computed: int, *, is_last: bool = False) -> list[Save]:
        request, run, streams = tracked.request, tracked.run, self._streams
        if run.first_computed is None or not self._provenance.trusts(run.origin):
            return []
        tracked.collect()
        found, chains = tracked.found, self._chains(tracked)
        computed = streams.aligned(min(computed, tracked.max_saved_tokens))
        # Beyond `num_tokens` lie drafts, which may yet be rejected, and tokens yet to be sampled.
        if found is None or request.num_tokens - streams.lookahead < computed:
            self._behind[tracked] = None
        if found is None or chains is None:
            return []
        if run.offered is None:
            # What is computed again was missing from the daemon, whatever the lookup said.
            run.offered = streams.aligned(min(found.own.shared_tokens, run.first_computed))
            run.saver = next(self._savers)
            if found.own.tokens <= run.first_computed:
                run.resumable = found.own.tokens
                run.windows = {group.id: run.resumable for group in self._windows}
                run.states_offered = {(group.id, run.resumable) for group in self._states}
            self._note_states_in_table(tracked, run.first_computed)
            for group in (*self._windows, *self._states):
                self._events.note(request, chains, group, group.needed(found.own.tokens))
        end = min(computed, chains.identified(request.num_tokens))
        self._report(tracked, chains, end)
        if not (self._may_save and self._link.up):
            run.states.clear()
            return []
        saves: list[Save] = []
        if end > run.offered:
            for group in self._full:
                blocks = group.needed(end)[run.offered // group.block_size :]
                pages = self._engine.table(request, group.id, blocks)
                saves += self._save(tracked, chains, group, blocks, pages)
            run.offered = end
        if end > run.windows_considered or is_last:
            for group in self._windows:
                saves += self._offer_windows(tracked, chains, group, end, is_last)
            run.windows_considered = end
        return saves + self._offer_states(tracked)

    def _report(self, tracked: Tracked, chains: Chains, end: int) -> None:
        """Tell the daemon of the pages of full attention that have become known."""
        run = tracked.run
        if end <= run.reported:
            return
        for group in self._full:
            blocks = group.needed(end)[run.reported // group.block_size :]
            digests = [chains.digests(stream, blocks) for stream in self._streams_of(group)]
            self._residency.add(self._engine.table(tracked.request, group.id, blocks), digests)
            self._events.note(tracked.request, chains, group, blocks)
        if self._may_save and not self._link.up:
            skipped = max(0, end - max(run.reported, run.offered or 0))
            self.skipped_blocks += skipped // self._streams.alignment
        run.reported = end

    def _offer_windows(
        self, tracked: Tracked, chains: Chains, group: Group, end: int, is_last: bool
    ) -> Iterator[Save]:
        """Windows that touch are saved as one."""
        run, first, pages = tracked.run, 0, list[int]()
        for tokens in self._window_ends(tracked, group, end, is_last):
            blocks, offered = group.needed(tokens), run.windows.get(group.id, 0)
            blocks = range(max(blocks.start, offered // group.block_size), blocks.stop)
            more = self._engine.table(tracked.request, group.id, blocks)
            if tokens <= offered or _internals.NO_PAGE in more:
                continue
            if blocks.start != first + len(pages):
                yield from self._save(
                    tracked, chains, group, range(first, first + len(pages)), pages
                )
                first, pages = blocks.start, []
            pages += more
            run.windows[group.id] = tokens
        yield from self._save(tracked, chains, group, range(first, first + len(pages)), pages)

    def _window_ends(self, tracked: Tracked, group: Group, end: int, is_last: bool) -> list[int]:
        run, streams, prompt = tracked.run, self._streams, tracked.request.num_prompt_tokens
        first = max(run.windows_considered + 1, streams.aligned(run.first_computed or 0))
        # Where this request went on, where the same prompt would, and where a longer one would.
        places = [run.first_computed or 0, streams.reusable(prompt), prompt, *run.junctions]
        if (limit := tracked.max_saved_tokens) < prompt:
            places.append(limit)
        ends = {tokens for tokens in map(streams.aligned, places) if first <= tokens <= end}
        interval = self._engine.retention_interval
        if interval is None or group.kind is Kind.CHUNKED:
            interval = streams.alignment
        if interval:
            ends.update(range(-(-first // interval) * interval, end + 1, interval))
        return sorted(ends | {end} if is_last else ends)

    def _note_states_in_table(self, tracked: Tracked, tokens: int) -> None:
        for group in self._states:
            for page in self._engine.table(tracked.request, group.id, group.needed(tokens)):
                self._note_state(tracked, group.id, page, tokens)

    def _note_state(self, tracked: Tracked, group: int, page: int, tokens: int) -> None:
        is_wanted = tokens == self._streams.aligned(tokens) <= tracked.max_saved_tokens
        if is_wanted and self._may_save and self._provenance.trusts(tracked.run.origin):
            tracked.run.states.append(State(group, page, tokens, self._provenance.origin_of(page)))

    def _offer_states(self, tracked: Tracked) -> list[Save]:
        """A table's states change in place, so only what vLLM itself has cached is believed."""
        request, run, saves = tracked.request, tracked.run, list[Save]()
        if (chains := self._chains(tracked)) is None or not self._link.up:
            return []
        states, run.states = run.states, []
        for number, page, tokens, origin in states:
            if (
                tokens <= (run.offered or 0)
                and (number, tokens) not in run.states_offered
                and self._provenance.origin_of(page) is origin
                and self._engine.caches_state(request, number, page, tokens)
            ):
                run.states_offered.add((number, tokens))
                group = self._streams.groups[number]
                saves += self._save(tracked, chains, group, group.needed(tokens), [page])
        run.resumable = self._resumable(tracked)
        return saves

    def _resumable(self, tracked: Tracked) -> int:
        run = tracked.run
        lengths = [run.offered or 0, *(run.windows.get(each.id, 0) for each in self._windows)]
        if self._states:
            lengths.append(max((tokens for _, tokens in run.states_offered), default=0))
        return min(lengths)

    def _save(
        self, tracked: Tracked, chains: Chains, group: Group, blocks: range, pages: list[int]
    ) -> Iterator[Save]:
        """One for each of the group's streams."""
        origin, streams = tracked.run.origin, self._streams
        assert origin is not None
        if not blocks:
            return
        end = blocks.stop * group.block_size
        if group.kind is not Kind.FULL:
            self._events.note(tracked.request, chains, group, blocks)
        blocks, pages = blocks[group.order], pages[group.order]
        for stream in self._streams_of(group):
            # By request and not by block, so that no block reaches the daemon before its parent.
            holders = streams.holders[stream]
            rank = holders[tracked.run.saver % len(holders)]
            parents: list[bytes] = []
            if group.kind is Kind.FULL:
                parents = chains.digests(stream, range(blocks.start)[-1:])
            elif anchors := streams.full(streams.of_rank[rank]) or streams.full(streams.own):
                parents = chains.digests(anchors[0], streams.group(anchors[0]).needed(end)[-1:])
            yield Save(
                rank,
                stream,
                pages,
                chains.scope(stream).pack(),
                chains.digests(stream, blocks),
                parents[0] if parents else None,
                origin.adapter,
                origin.since,
            )

    def _streams_of(self, group: Group) -> list[Stream]:
        return [stream for stream in self._streams.own if stream.group == group.id]
