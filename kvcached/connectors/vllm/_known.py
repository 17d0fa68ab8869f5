"""vLLM's request fields and settings, by what they do to KV. Anything else must be at its default.

A test fails when a release of vLLM has a field that is not listed here.
"""

import dataclasses
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import msgspec

from kvcached.connectors.vllm import _internals


class Fields(NamedTuple):
    """Names, apart by white space."""

    harmless: str = ""
    """KV stays the same function of the scope and the tokens, but for rounding."""
    handled: str = ""
    """The scope, the digests or a check at start-up covers them."""
    scoped: str = ""
    """They join the scope when they are not at their default."""
    unsafe: str = ""
    """Known to make KV depend on something that the connector cannot name."""

    @property
    def safe(self) -> list[str]:
        return f"{self.harmless} {self.handled}".split()


REQUEST = {
    "Request": Fields(
        harmless="""request_id client_index arrival_time priority trace_headers block_hasher
            block_hashes session_id reasoning_ended reasoning_parser_kwargs abort_immediately
            kv_hints""",
        handled="""prompt_token_ids sampling_params pooling_params mm_features lora_request
            cache_salt""",
        # Embeddings have no token ids, and a streaming session rewrites its tokens.
        unsafe="prompt_embeds prompt_is_token_ids resumable",
    ),
    # These choose and report tokens. Those that need the prompt computed turn off loads in vLLM.
    "SamplingParams": Fields(
        harmless="""n presence_penalty frequency_penalty repetition_penalty temperature
            watermarking top_p top_k min_p seed stop stop_token_ids ignore_eos max_tokens min_tokens
            logprobs prompt_logprobs prompt_logprob_token_ids prompt_logprob_start logprob_token_ids
            flat_logprobs detokenize skip_special_tokens spaces_between_special_tokens
            include_stop_str_in_output output_kind stream_interval skip_clone
            output_text_buffer_length structured_outputs logit_bias allowed_token_ids bad_words
            skip_reading_prefix_cache thinking_token_budget repetition_detection
            routed_experts_prompt_start trace_decode_token_ids _eos_token_id _all_stop_token_ids
            _watermarking_skipped _stop_token_ids_set _bad_words_token_ids _detokenize_logprobs""",
        handled="extra_args",
    ),
    "PoolingParams": Fields(
        harmless="""use_activation dimensions step_tag_id returned_token_ids task requires_token_ids
            skip_reading_prefix_cache late_interaction_params late_chunking_params output_kind""",
        unsafe="extra_kwargs",
    ),
    "LoRARequest": Fields(
        harmless="lora_name base_model_name",
        handled="lora_int_id lora_path load_inplace is_3d_lora_weight",
    ),
    "MultiModalFeatureSpec": Fields(
        harmless="""mm_hash skip_mm_cache encoder_input_is_fallback
            shm_encoder_input_source""",
        handled="data modality identifier mm_position is_metadata_only",
    ),
    "PlaceholderRange": Fields(handled="offset length is_embed"),
}
# Models and plugins read the other keys of `extra_args`, and may change attention by them.
_HARMLESS_EXTRA_ARGS = {"kv_transfer_params", "ec_transfer_params", "kv_cache_report_mode"}

# By the path from `VllmConfig`. A section that is listed as harmless is so with all its fields.
SETTINGS = {
    "": Fields(
        harmless="""device_config kernel_config compilation_config optimization_level
            performance_mode mamba_config engram_config watermark_config structured_outputs_config
            reasoning_config aux_output_config observability_config logging_config profiler_config
            watchdog_config shutdown_timeout instance_id kv_events_config ec_events_config
            ec_manager_config ec_transfer_config weight_transfer_config model_share_config""",
        handled="""model_config cache_config parallel_config scheduler_config load_config
            offload_config attention_config lora_config speculative_config
            diffusion_config quant_config kv_transfer_config num_hash_lookahead_tokens""",
        scoped="additional_config",
    ),
    "model_config": Fields(
        harmless="""tokenizer tokenizer_mode tokenizer_revision skip_tokenizer_init
            trust_remote_code hf_token is_submodel_config word_embeddings_untied_by_checkpoint
            allowed_local_media_path allowed_media_domains spec_target_max_model_len
            allow_deprecated_quantization enforce_eager return_sampling_mask max_logprobs
            logprobs_mode use_fp64_gumbel enable_trace_replay enable_prompt_embeds served_model_name
            generation_config override_generation_config masked_token_ids logits_processors
            enable_sleep_mode sleep_preserve_parameter_names sleep_mode_backend
            sleep_mode_offload_cudagraph enable_nccl_comm_suspend checkpoint_prepare_on_startup
            enable_cumem_allocator io_processor_plugin renderer_num_workers""",
        handled="""model model_weights revision code_revision dtype seed hf_config hf_text_config
            hf_config_path hf_overrides config_format max_model_len quantization quantization_config
            disable_sliding_window model_class_overrides model_impl runner convert pooler_config
            multimodal_config""",
    ),
    "model_config.multimodal_config": Fields(
        harmless="""language_model_only limit_per_prompt enable_mm_embeds mm_device_do_normalize
            mm_hasher_algorithm mm_shm_cache_max_object_size_mb
            mm_shm_cache_buffer_name mm_encoder_tp_mode mm_encoder_attn_backend
            interleave_mm_strings skip_mm_profiling mm_tensor_ipc mm_ipc_gpu_memory_gb
            mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin
            mm_encoder_fp8_scale_save_every_wrap""",
        handled="""media_io_kwargs mm_processor_kwargs mm_processor_cache_gb mm_encoder_attn_dtype
            mm_processor_cache_type video_pruning_rate video_pruning_method
            allow_missing_mm_embeddings""",
        unsafe="mm_encoder_only mm_encoder_fp8_scale_path",
    ),
    "cache_config": Fields(
        harmless="""user_specified_block_size gpu_memory_utilization num_gpu_blocks_override
            num_gpu_blocks num_cpu_blocks kv_cache_size_tokens kv_cache_max_concurrency
            kv_cache_memory_bytes enable_extensible_kv_cache kv_offloading_size
            kv_offloading_backend prefix_caching_hash_algo prefix_cache_retention_interval
            hash_block_size cache_hit_alignment_tokens kv_sharing_fast_prefill mamba_block_size
            mamba_page_size_padded enable_mamba_shared_prefix_checkpoint replayssm_buffer_len
            swa_bounded_replay _block_size_resolved _extensible_kv_cache_resolved""",
        handled="""block_size effective_attention_block_size kv_cache_layout prefix_match_unit
            cache_dtype kv_cache_dtype_skip_layers is_attention_free sliding_window
            enable_prefix_caching skip_page_size_padded use_replayssm use_kda_recoverssm""",
        scoped="sliding_window_cache_dtype mamba_cache_dtype mamba_ssm_cache_dtype",
    ),
    "parallel_config": Fields(
        harmless="""data_parallel_size data_parallel_size_local data_parallel_rank
            data_parallel_rank_local data_parallel_master_ip data_parallel_rpc_port
            data_parallel_coordinator_startup_timeout_seconds dp_sync_interval
            data_parallel_master_port data_parallel_backend data_parallel_external_lb
            data_parallel_hybrid_lb data_parallel_index is_moe_model enable_hc_sp
            enable_expert_parallel enable_batch_sharded_sampling enable_ep_weight_filter eplb_config
            expert_placement_strategy all2all_backend all2all_timeout_seconds mori_ep_v2
            max_parallel_loading_workers disable_custom_all_reduce enable_shm_tensor_arena
            elastic_ep_max_dp_size enable_dbo ubatch_size dbo_decode_token_threshold
            dbo_prefill_token_threshold dbo_schedule disable_nccl_for_dp_synchronization
            ray_workers_use_nsight ray_runtime_env placement_group master_addr master_port node_rank
            nnodes numa_bind numa_bind_nodes numa_bind_cpus assigned_physical_gpu_ids
            distributed_timeout_seconds cpu_distributed_timeout_seconds world_size rank
            dcp_kv_cache_interleave_size dcp_comm_backend dcp_q_replicate
            cp_kv_cache_interleave_size enable_fault_tolerance fault_tolerance_config
            _all2all_backend_auto_one_sided _numa_bind_auto _data_parallel_master_port_list
            _coord_store_port _allow_auto_resolve_cp_interleave_size _api_process_count
            _api_process_rank""",
        handled="""tensor_parallel_size pipeline_parallel_size prefill_context_parallel_size
            decode_context_parallel_size distributed_executor_backend enable_eplb worker_cls""",
        scoped="worker_extension_cls",
        # It captures graphs again, and replaces the model, while the engine serves.
        unsafe="enable_elastic_ep",
    ),
    "scheduler_config": Fields(
        harmless="""runner_type max_num_batched_tokens max_num_scheduled_tokens max_num_seqs
            max_num_active_seqs max_num_inflight_kv_loads max_async_kv_loads_per_step
            long_prefill_token_threshold long_prefill_token_threshold_adaptive
            pp_microbatch_min_tokens max_num_queued_reqs max_num_queued_tokens is_multimodal_model
            max_num_encoder_input_tokens encoder_cache_size policy disable_chunked_mm_input
            scheduler_reserve_full_isl watermark prefill_schedule_interval enable_prefill_hold
            prefill_hold_ttft_weight prefill_hold_max_wait cache_aware_admission_window
            cache_aware_admission_threshold async_scheduling async_scheduling_depth
            stream_interval""",
        handled="enable_chunked_prefill disable_hybrid_kv_cache_manager",
        unsafe="scheduler_cls",
    ),
    "load_config": Fields(
        harmless="""download_dir safetensors_load_strategy safetensors_prefetch_num_threads
            safetensors_prefetch_block_size device use_tqdm_on_load release_weight_page_cache
            pt_load_map_location shuffle_safetensors_files""",
        scoped="load_format model_loader_extra_config ignore_patterns",
    ),
    "offload_config": Fields(harmless="offload_backend uva", handled="prefetch"),
    # Layers take turns in the same memory, so a change of weights could not be told.
    "offload_config.prefetch": Fields(
        harmless="offload_num_in_group offload_prefetch_step offload_params",
        unsafe="offload_group_size",
    ),
    "attention_config": Fields(
        harmless="""minimax_m3_msa_decode_backend flash_attn_version tokenspeed_mla_min_split_kv
            flash_attn_max_num_splits_for_cuda_graph tq_max_kv_splits_for_cuda_graph
            use_trtllm_attention disable_flashinfer_q_quantization mla_prefill_backend
            use_prefill_query_quantization flashinfer_paged_backend trtllm_ragged_backend
            indexer_kv_dtype indexer_decode_cp indexer_sparse_logits indexer_logits_dtype
            sparse_mla_shard_q sparse_mla_shard_q_mode sparse_mla_shard_q_min_tokens
            minimax_m3_indexer_cp sparse_mla_force_mqa sparse_mla_prefill_workspace_factor
            flex_attn_block_m flex_attn_block_n flex_attn_q_block_size flex_attn_kv_block_size""",
        handled="backend backend_per_kind use_non_causal",
        unsafe="hisparse_config",
    ),
    "lora_config": Fields(
        harmless="""max_lora_rank max_expert_lora_rank max_loras split_k_reduction
            fully_sharded_loras max_cpu_loras default_mm_loras specialize_active_lora
            max_lora_cls_labels""",
        handled="lora_dtype target_modules enable_tower_connector_lora",
        scoped="enable_embedding_modules enable_mixed_moe_lora_format enable_moe_shared_loras",
    ),
    # A draft model's KV is stored with the model's. How drafts are made and judged is not in it.
    "speculative_config": Fields(
        harmless="""enforce_eager num_speculative_tokens num_speculative_tokens_per_batch_size
            draft_enable_eplb resolved_draft_num_redundant_experts tensor_parallel_size moe_backend
            index_share_for_mtp_iteration draft_lm_head_quantization use_local_argmax_reduction
            prompt_lookup_max prompt_lookup_min target_model_config target_parallel_config
            suffix_decoding_max_tree_depth suffix_decoding_max_cached_requests
            suffix_decoding_corpus_tokens suffix_decoding_max_spec_factor
            suffix_decoding_min_token_prob rejection_sample_method synthetic_acceptance_rates
            synthetic_acceptance_length enable_adaptive_verification prefill_context_kv_only
            prefill_skip_draft_verification draft_sample_method draft_temperature_scale
            dspark_draft_topk xpress_topc fly_window_size fly_entropy_threshold
            fly_entropy_top_k""",
        handled="""model subfolder method custom_method revision code_revision quantization
            attention_backend kv_cache_dtype max_model_len parallel_drafting speculator_options
            draft_model_config draft_load_config draft_parallel_config draft_tensor_parallel_size
            draft_decode_context_parallel_size""",
    ),
}


def unsafe_request_field(request: Any) -> str | None:
    """The first field that may make this request's KV more than a function of its tokens."""
    media = request.mm_features
    parts = [request.sampling_params, request.pooling_params, request.lora_request, *media]
    for part in filter(None, (request, *parts, *(item.mm_position for item in media))):
        kind: type = type(part)
        for name, default in _doubtful_request_fields(kind).items():
            if not _is_default(getattr(part, name, default), default):
                return name
    extra = request.sampling_params and request.sampling_params.extra_args
    return "extra_args" if extra and extra.keys() - _HARMLESS_EXTRA_ARGS else None


def unsafe_setting(config: Any) -> str | None:
    """The first setting that is not at its default, and is not known to be safe."""
    for path, section, fields in sections(config):
        for name in _changed(section, skipped=[*fields.safe, *fields.scoped.split()]):
            return f"{path}.{name}".lstrip(".")
    return None


def scoped_settings(config: Any) -> dict[str, object]:
    return {
        name: getattr(section, name)
        for _, section, fields in sections(config)
        for name in _changed(section, skipped=fields.safe)
    }


def sections(config: Any) -> Iterator[tuple[str, Any, Fields]]:
    for path, fields in SETTINGS.items():
        section = config
        for name in filter(None, path.split(".")):
            section = getattr(section, name)
        if section is not None:
            yield path, section, fields


def defaults(kind: type, skipped: Collection[str] = ()) -> dict[str, object]:
    """Each field of a dataclass, a struct or a constructor, with its default or with None."""
    fields: Iterable[Any]
    if dataclasses.is_dataclass(kind):
        fields = dataclasses.fields(kind)
    elif issubclass(kind, msgspec.Struct):
        fields = msgspec.structs.fields(kind)
    else:
        fields = inspect.signature(kind).parameters.values()
    return {field.name: _default(field) for field in fields if field.name not in skipped}


def _default(field: Any) -> object:
    if callable(factory := getattr(field, "default_factory", None)):
        return factory()
    if hasattr(field.default, "get_default"):  # pydantic's own kind of field
        return field.default.get_default(call_default_factory=True)
    absent = (dataclasses.MISSING, msgspec.NODEFAULT, inspect.Parameter.empty)
    return None if any(field.default is each for each in absent) else field.default


@cache
def _doubtful_request_fields(kind: type) -> Mapping[str, object]:
    """A subclass may add fields, and those count as unknown."""
    bases = [name for name, base in _internals.request_types().items() if issubclass(kind, base)]
    return defaults(kind, [name for base in bases for name in REQUEST[base].safe])


def _changed(section: Any, skipped: Collection[str]) -> list[str]:
    found = defaults(type(section), skipped).items()
    return [name for name, default in found if not _is_default(getattr(section, name), default)]


def _is_default(value: object, default: object) -> bool:
    # Tensors do not compare to one truth value.
    return value is default or (isinstance(value, type(default)) and (value == default) is True)
