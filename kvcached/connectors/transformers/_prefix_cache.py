"""Restores the longest cached prefix into a `DynamicCache`, and saves what is new."""

import logging
import operator
import os
from collections import Counter, deque
from typing import Any, Self

import torch
from transformers import DynamicCache, GenerationMixin

from kvcached import InvalidRequest, Scope
from kvcached.connectors import Unsupported
from kvcached.connectors._shared import transfer
from kvcached.connectors._shared.identity import fingerprint
from kvcached.connectors._shared.link import DEFAULT_TIMEOUT_SECONDS, Link
from kvcached.connectors._shared.prefill import PrefillRate
from kvcached.connectors._shared.settings import Settings
from kvcached.connectors._shared.uncached import Uncached
from kvcached.connectors.transformers._blocks import Blocks, Lookup
from kvcached.connectors.transformers._history import Origin, StalePrefix, WatchedCache, watch
from kvcached.connectors.transformers._model import Description, describe
from kvcached.connectors.transformers._probe import cache_keyword
from kvcached.connectors.transformers._safe import (
    PROMPT_OUTPUTS,
    Reason,
    unsafe_model,
    unsafe_option,
)
from kvcached.connectors.transformers._state import stamp

logger = logging.getLogger(__name__)

_PADDED = Reason("padding", "the input is padded, or may be: pass its attention mask")
# Without full attention, no stored chain shows where prompts part. So many are remembered instead.
_RECENT_PROMPTS = 16
_CACHE_KEYWORD = cache_keyword(GenerationMixin.prepare_inputs_for_generation)


class PrefixCache:
    """Shares one model's KV through the daemon. While that is away, prompts are recomputed.

    Raises `Unsupported` for a model whose cache cannot be restored exactly. Only callers with the
    same `salt` share blocks. With `skip_slow_loads`, blocks are not fetched from a tier that is
    slower than this model's prefill. A request that is not known to be safe runs uncached.
    """

    def __init__(
        self,
        model: Any,
        uds: str | os.PathLike[str] | None = None,
        *,
        block_size: int = 16,
        salt: str | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        skip_slow_loads: bool = True,
        tenant: str | None = None,
        engine_name: str | None = None,
        pack: bool = False,
    ) -> None:
        settings = Settings(tenant=tenant, engine_name=engine_name, pack=pack)
        self._model = model
        self._owner = {} if salt is None else {"salt": fingerprint(salt)}
        self._owner |= {"tenant": tenant} if tenant else {}
        self._description = describe(model, block_size, self._owner)
        self._rate, self._skips_slow_loads = PrefillRate(), skip_slow_loads
        self._recent: deque[list[bytes]] = deque(maxlen=_RECENT_PROMPTS)
        self._uncached = Uncached(logger)
        self._hooks: list[Any] = []
        self._link = Link(uds, timeout, engine=settings.engine)
        self._blocks = Blocks(self._link, pack)
        self._blocks.self_test(self._description)
        self._link.connect()

    @property
    def scope(self) -> Scope:
        """The scope of the model as it is now: that of its full-attention layers, if it has any."""
        return self._describe().scopes[0]

    @property
    def uncached(self) -> Counter[str]:
        """How many requests went uncached, for each reason."""
        return self._uncached.counts()

    @property
    def saved_bytes(self) -> Counter[str]:
        """Of the new blocks so far: `saved_kv_bytes`, and `saved_stored_bytes` after packing."""
        return transfer.saved_bytes(self._link)

    def generate(
        self, input_ids: torch.Tensor | None = None, *, store: bool = True, **arguments: Any
    ) -> Any:
        """`model.generate`, between `restore` and `save`. Without `store`, nothing is saved."""
        given = arguments if input_ids is None else {"input_ids": input_ids, **arguments}
        options = self._options(arguments)
        reason = unsafe_option(options)
        if reason or input_ids is None:
            self._leave_uncached(
                input_ids, reason or Reason("input_ids", "no input_ids were given")
            )
            return self._model.generate(**given)
        cache = self._restore(input_ids, options)
        if cache is None:
            return self._model.generate(**given)
        cache.in_callers_hands, cache.keeps_checkpoints = False, store and self._link.up
        copies = max(options.get("num_beams") or 1, options.get("num_return_sequences") or 1)
        try:
            if cache.keeps_checkpoints and cache.description.has_states:
                for end in sorted(cache.wanted):  # A state can be taken only between steps.
                    cache.run_until(end * cache.description.block_size)
            if copies > 1:
                cache.batch_repeat_interleave(copies)
            output = self._model.generate(**given | {_CACHE_KEYWORD: cache})
        except StalePrefix:  # Another thread changed the model, and no token was computed yet.
            self.save(cache)
            return self._model.generate(**given)
        if store:
            self.save(cache, getattr(output, "sequences", output))
        return output

    def restore(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None
    ) -> DynamicCache:
        """A cache for the model that holds the longest prefix that every row has stored.

        At least the last token is left to compute. Padded input gets an empty cache. If the
        prefix turns out not to fit the model's first step, that step raises `InvalidRequest`.
        """
        cache = self._restore(input_ids, self._options({"attention_mask": attention_mask}))
        return DynamicCache(config=self._model.config) if cache is None else cache

    def save(self, cache: DynamicCache, sequences: torch.Tensor | None = None) -> int:
        """Store the new blocks of a cache from `restore`, and return how many tokens they hold.

        With the `sequences` that `generate` returned, the answer is stored as well as the prompt.
        Nothing is stored unless the model was seen to compute it from these tokens alone.
        """
        if not isinstance(cache, WatchedCache) or not cache.length:
            return 0
        cache.notice_edits()
        if cache.doubt:
            self._uncached.note(*cache.doubt)
            return 0
        tokens = _tokens_to_save(cache, sequences)
        new_blocks = tokens.shape[1] // cache.description.block_size - cache.restored_blocks
        if new_blocks <= 0 or not self._link.up:
            return 0
        if reason := _unsaveable(cache, tokens):
            self._uncached.note(*reason)
            return 0
        distinct = {each.numpy().tobytes(): row for row, each in enumerate(tokens)}
        saved = sum(self._blocks.save(cache, row, tokens[row]) for row in distinct.values())
        return saved * cache.description.block_size

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        transfer.close(self._link)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _describe(self) -> Description:
        if self._description.stamp != stamp(self._model):
            self._description = describe(self._model, self._description.block_size, self._owner)
        return self._description

    def _options(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments of `generate`, over what its configurations add to them."""
        options = {name: getattr(self._model.config, name, None) for name in PROMPT_OUTPUTS}
        for config in (self._model.generation_config, arguments.get("generation_config")):
            fields = {} if config is None else vars(config)
            options |= {k: v for k, v in fields.items() if v is not None and k[0] != "_"}
        return options | {k: v for k, v in arguments.items() if k != "generation_config"}

    def _restore(self, input_ids: torch.Tensor, options: dict[str, Any]) -> WatchedCache | None:
        if not (isinstance(input_ids, torch.Tensor) and input_ids.ndim == 2 and input_ids.numel()):
            raise InvalidRequest("input_ids must be a tensor of shape (rows, tokens), not empty")
        if reason := _PADDED if _may_be_padded(input_ids, options) else unsafe_model(self._model):
            self._leave_uncached(input_ids, reason)
            return None
        prompt = input_ids.cpu().clone()
        lookup = self._look_up(prompt)
        # The SSD or a peer is read while the weights are checked. Nothing is loaded before that.
        lookup.prefetch()
        try:
            description = self._describe()
        except Unsupported as error:
            self._leave_uncached(input_ids, Reason("model_changed", str(error)))
            return None
        if description is not lookup.description:
            lookup = self._look_up(prompt)
        self._hooks += watch(self._model)
        cache = WatchedCache(
            prompt, description, self._rate, Origin(self._model, description.stamp)
        )
        self._blocks.load(cache, lookup)
        lookup.report(cache.restored_blocks, self._rate.tokens_per_sec)
        if description.trailing:
            ends = (self._shared_blocks(lookup), lookup.blocks)
            cache.wanted = {end for end in ends if end > cache.restored_blocks}
        return cache

    def _look_up(self, prompt: torch.Tensor) -> Lookup:
        rate = self._rate.tokens_per_sec if self._skips_slow_loads else None
        return Lookup(self._link, self._description, prompt, rate)

    def _leave_uncached(self, input_ids: object, reason: Reason) -> None:
        self._link.client.report_request(
            "",
            [(self._description.scopes[0], [])],
            tokens=input_ids.numel() if isinstance(input_ids, torch.Tensor) else 0,
            reason="not_cacheable",
            detail=self._uncached.note(*reason),
        )

    def _shared_blocks(self, lookup: Lookup) -> int:
        """Where this prompt parts from earlier ones, as the next may too."""
        if lookup.description.has_full_attention:
            return lookup.full_blocks
        chain = lookup.chains[0][0]
        shared = max((sum(map(operator.eq, chain, each)) for each in list(self._recent)), default=0)
        self._recent.append(chain)
        return shared


def _may_be_padded(input_ids: torch.Tensor, options: dict[str, Any]) -> bool:
    if (mask := options.get("attention_mask")) is not None:
        return bool(mask.shape != input_ids.shape or not mask.all())
    # Without a mask, `generate` hides the padding token unless that also ends a text.
    pad, end = options.get("pad_token_id"), options.get("eos_token_id")
    ends = [] if end is None else torch.as_tensor(end).flatten().tolist()
    if pad not in (None, *ends) and (input_ids == pad).any():
        return True
    # The caller may yet give `generate` a mask. Tokenizers often pad with the end token.
    edges = input_ids[:, [0, -1]].flatten().tolist()
    return len(input_ids) > 1 or any(token in ends for token in edges)


def _tokens_to_save(cache: WatchedCache, sequences: torch.Tensor | None) -> torch.Tensor:
    tokens, length = cache.prompt_of_each_row(), cache.prompt.shape[1]
    # Beam search returns sequences in another order than its cache's rows.
    if sequences is not None and not cache.rows_moved:
        if not torch.equal(sequences[:, :length].cpu(), tokens):
            raise InvalidRequest("these sequences do not continue the prompt of this cache")
        tokens = sequences.cpu()
        if cache.length > tokens.shape[1]:
            raise InvalidRequest("this cache holds more tokens than these sequences")
    return tokens[:, : cache.length]


def _unsaveable(cache: WatchedCache, tokens: torch.Tensor) -> Reason | None:
    if not torch.equal(cache.tokens[:, : tokens.shape[1]].long(), tokens.long()):
        return Reason("other_tokens", "the model ran other tokens than those that were to be saved")
    return cache.origin.change(read_weights=True)
