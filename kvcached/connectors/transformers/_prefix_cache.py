"""Restores the longest cached prefix into a `DynamicCache`, and saves what is new."""

import os
from typing import Any, Self

import torch
from transformers import DynamicCache, GenerationMixin

from kvcached import Client, InvalidRequest, Scope
from kvcached.connectors._shared import transfer
from kvcached.connectors._shared.link import DEFAULT_TIMEOUT_SECONDS, Link
from kvcached.connectors._shared.prefill import PrefillRate
from kvcached.connectors.transformers._cache import RestoredCache
from kvcached.connectors.transformers._model import (
    Description,
    cache_keyword,
    describe,
    is_random,
    stamp,
)

# Arguments of `generate` that change the KV behind the token ids, choose another cache, or make it
# run the whole prompt whatever the cache holds.
_UNCACHEABLE_ARGUMENTS = (
    "assistant_early_exit",
    "assistant_model",
    "cache",
    "cache_implementation",
    "custom_generate",
    "inputs_embeds",
    "past_key_values",
    "position_ids",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "token_healing",
    "token_type_ids",
    "use_mtp",
)
_CACHE_KEYWORD = cache_keyword(GenerationMixin.prepare_inputs_for_generation)


class PrefixCache:
    """Shares one model's KV through the daemon. While that is away, prompts are recomputed.

    Raises `Unsupported` for a model whose cache cannot be restored exactly. Only callers with the
    same `salt` share blocks. With `skip_slow_loads`, blocks are not fetched from a tier that is
    slower than this model's prefill.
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
    ) -> None:
        self._model = model
        self._salt = salt
        self._description = describe(model, block_size, salt)
        self._rate = PrefillRate(skip_slow_loads)
        self._link = Link(uds, timeout)
        self._link.connect()

    @property
    def scope(self) -> Scope:
        """The scope of the model as it is now."""
        return self._describe().scope

    def generate(self, input_ids: torch.Tensor | None = None, **arguments: Any) -> Any:
        """`model.generate`, between `restore` and `save`."""
        config = arguments.get("generation_config") or self._model.generation_config

        def setting(name: str) -> Any:
            return arguments.get(name, getattr(config, name, None))

        special = (setting(name) for name in _UNCACHEABLE_ARGUMENTS)
        if (
            input_ids is None
            or setting("use_cache") is False
            or any(value is not None and value is not False for value in special)
        ):
            given = {} if input_ids is None else {"input_ids": input_ids}
            return self._model.generate(**given, **arguments)
        cache = self.restore(input_ids, arguments.get("attention_mask"))
        if (copies := max(setting("num_beams") or 1, setting("num_return_sequences") or 1)) > 1:
            cache.batch_repeat_interleave(copies)
        output = self._model.generate(input_ids=input_ids, **arguments | {_CACHE_KEYWORD: cache})
        self.save(cache, getattr(output, "sequences", output))
        return output

    def restore(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None
    ) -> DynamicCache:
        """A cache for the model that holds the longest prefix that every row has stored.

        At least the last token is left to compute. Padded input gets an empty cache.
        """
        if not (isinstance(input_ids, torch.Tensor) and input_ids.ndim == 2 and input_ids.numel()):
            raise InvalidRequest("input_ids must be a tensor of shape (rows, tokens), not empty")
        if is_random(self._model) or self._may_be_padded(input_ids, attention_mask):
            return DynamicCache()
        cache = RestoredCache(input_ids.cpu().clone(), self._describe(), self._rate)
        chains = [cache.description.scope.digests(row[:-1]) for row in cache.prompt]

        def match(client: Client) -> int:
            rate = self._rate.tokens_per_sec
            return min(client.match(chain, prefill_tokens_per_sec=rate) for chain in chains)

        if count := self._link.call(match, 0):
            self._load(cache, [chain[:count] for chain in chains])
        return cache

    def save(self, cache: DynamicCache, sequences: torch.Tensor | None = None) -> int:
        """Store the new blocks of a cache from `restore`, and return how many tokens they hold.

        With the `sequences` that `generate` returned, the answer is stored as well as the prompt.
        """
        if not isinstance(cache, RestoredCache) or not cache.get_seq_length():
            return 0
        tokens, length = cache.prompt_of_each_row(), cache.prompt.shape[1]
        # Beam search returns sequences in another order than its cache's rows.
        if sequences is not None and not cache.rows_moved:
            if not torch.equal(sequences[:, :length].cpu(), tokens):
                raise InvalidRequest("these sequences do not continue the prompt of this cache")
            tokens = sequences.cpu()
            if cache.get_seq_length() > tokens.shape[1]:
                raise InvalidRequest("this cache holds more tokens than these sequences")
        if not self._link.up or cache.description.stamp != stamp(self._model):
            return 0
        tokens = tokens[:, : cache.get_seq_length()]
        distinct = {each.numpy().tobytes(): row for row, each in enumerate(tokens)}
        return sum(self._save_row(cache, row, tokens[row]) for row in distinct.values())

    def close(self) -> None:
        transfer.close(self._link)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _describe(self) -> Description:
        if self._description.stamp != stamp(self._model):
            self._description = describe(
                self._model, self._description.scope.block_size, self._salt
            )
        return self._description

    def _may_be_padded(self, input_ids: torch.Tensor, mask: torch.Tensor | None) -> bool:
        if mask is not None:
            return bool(mask.shape != input_ids.shape or not mask.all())
        # Without a mask, `generate` hides the padding token unless that also ends a text.
        config = self._model.generation_config
        ends = (
            config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        )
        if config.pad_token_id not in (None, *ends) and (input_ids == config.pad_token_id).any():
            return True
        # The caller may yet give `generate` a mask. Tokenizers often pad with the end token.
        edges = input_ids[:, [0, -1]].flatten().tolist()
        return len(input_ids) > 1 or any(token in ends for token in edges)

    def _load(self, cache: RestoredCache, chains: list[list[bytes]]) -> None:
        size, count = cache.description.scope.block_size, len(chains[0])
        tensors = cache.allocate()
        for row, chain in enumerate(chains):
            memory = transfer.pages_of([_paged(tensor[row], size) for tensor in tensors])
            count = transfer.load(
                self._link, memory, chain[:count], range(count), fence=memory.fence()
            )
        if count:
            cache.adopt(tensors, count)

    def _save_row(self, cache: RestoredCache, row: int, tokens: torch.Tensor) -> int:
        scope, first = cache.description.scope, cache.restored_blocks
        chain = scope.digests(tokens)
        tensors = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
        # Autocast may have been on for only one of `restore` and the model's run.
        if len(chain) <= first or any(
            tensor.dtype != part.dtype
            for tensor, part in zip(tensors, cache.description.parts, strict=True)
        ):
            return 0
        memory = transfer.pages_of([_paged(tensor[row], scope.block_size) for tensor in tensors])
        return scope.block_size * transfer.save(
            self._link,
            memory,
            scope,
            chain[first:],
            range(first, len(chain)),
            parent=chain[first - 1] if first else None,
            layers=cache.description.layers,
            fence=memory.fence(),
        )


def _paged(tensor: torch.Tensor, block_size: int) -> torch.Tensor:
    """(head, token, dim) as (block, head, token, dim), without the tokens of a last part block."""
    blocks = tensor.shape[1] // block_size
    return tensor[:, : blocks * block_size].unflatten(1, (blocks, block_size)).transpose(0, 1)
