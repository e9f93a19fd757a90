"""The flags of `vllm serve` that are not config keys of ours, by their names with underscores.

The list is that of vLLM 0.32, with some older flags that model cards still show.
"""

from typing import Any, NamedTuple


class SameAs(NamedTuple):
    """Stands for the value that was given to one of our own keys."""

    key: str


_EITHER = (False, True)

# What Rayloom lacks, the flags that ask for it, and each flag's value that does not. A tuple holds
# several, and the log then says that the choice has no effect. The first also gives the flag's
# form: a bool is a switch, a list takes several words, and any other takes one. None and an empty
# value never ask for anything.
_LACKS: dict[str, dict[str, Any]] = {
    # The model
    "Rayloom generates, embeds, classifies and scores, and has no other task": {
        "task": "auto",
        "diffusion_config": None,
        "enable_flash_late_interaction": _EITHER,
    },
    "Rayloom takes a scheme only from the checkpoint, or from quantization": {
        "quantization_config": None,
        "allow_deprecated_quantization": _EITHER,
    },
    "Rayloom reads only Hugging Face's formats of tokenizer and config": {
        "tokenizer_mode": ("auto", "hf"),
        "config_format": ("auto", "hf"),
    },
    "Rayloom has no routes for tokens alone, so use skip_tokenizer_init": {"tokens_only": False},
    "Rayloom has no separate source for a model's config or code": {
        "hf_config_path": SameAs("model"),
        "code_revision": SameAs("revision"),
    },
    "Rayloom has no flag of this name, so put the field in hf_overrides": {
        "rope_scaling": None,
        "rope_theta": None,
    },
    "Rayloom has no sampling defaults but those of generation_config.json": {
        "override_generation_config": None,
    },
    "Rayloom cannot turn a sliding window off": {"disable_sliding_window": False},
    "Rayloom has no choice of how weights are loaded": {
        "safetensors_load_strategy": "lazy",
        "safetensors_prefetch_num_threads": 8,
        "safetensors_prefetch_block_size": 16 * 2**20,
        "model_loader_extra_config": None,
        "ignore_patterns": ["original/**/*"],
        "pt_load_map_location": "cpu",
        "max_parallel_loading_workers": 1,
        "use_tqdm_on_load": _EITHER,
    },
    "Rayloom has no plug-ins": {
        "model_class_overrides": None,
        "logits_processors": [],
        "io_processor_plugin": None,
        "reasoning_parser_plugin": None,
        "tool_parser_plugin": None,
        "worker_cls": "auto",
        "worker_extension_cls": None,
        "scheduler_cls": None,
        "middleware": None,
        "additional_config": None,
    },
    "Rayloom applies LoRA only to the layers of a text model, in that model's dtype and shards": {
        "lora_dtype": ("auto", SameAs("dtype")),
        "enable_tower_connector_lora": False,
        "fully_sharded_loras": _EITHER,
        "default_mm_loras": None,
        "specialize_active_lora": _EITHER,
        "enable_mixed_moe_lora_format": False,
        "enable_moe_shared_loras": False,
        "max_lora_cls_labels": None,
    },
    "Rayloom has no state-space or n-gram layers, and no settings for linear attention": {
        "mamba_backend": "triton",
        "mamba_ssu_algorithm": None,
        "enable_mamba_cache_stochastic_rounding": False,
        "mamba_cache_philox_rounds": 0,
        "mamba_cache_dtype": "auto",
        "mamba_ssm_cache_dtype": "auto",
        "mamba_block_size": None,
        "mamba_cache_mode": "none",
        "enable_mamba_shared_prefix_checkpoint": False,
        "replayssm_buffer_len": 16,
        "use_replayssm": False,
        "gdn_prefill_backend": None,
        "kda_prefill_backend": "auto",
        "kda_decode_backend": "auto",
        "engram_config": None,
    },
    "Rayloom cannot put an engine to sleep, or change its weights": {
        "enable_sleep_mode": False,
        "sleep_mode_offload_cudagraph": False,
        "sleep_preserve_parameter_names": [],
        "enable_cumem_allocator": False,
        "enable_nccl_comm_suspend": False,
        "weight_transfer_config": None,
    },
    # Several GPUs
    "Rayloom's tensor parallelism has no setting but tensor_parallel_size": {
        "disable_custom_all_reduce": _EITHER,
        "enable_hc_sp": False,
        "enable_batch_sharded_sampling": False,
        "enable_shm_tensor_arena": False,
        "distributed_timeout_seconds": None,
        "cpu_distributed_timeout_seconds": None,
        "mm_encoder_tp_mode": ("weights", "data"),
    },
    "Rayloom has no pipeline parallelism": {"pipeline_parallel_size": 1},
    "Rayloom has no context parallelism": {
        "decode_context_parallel_size": 1,
        "prefill_context_parallel_size": 1,
        "dcp_comm_backend": None,
        "dcp_q_replicate": False,
        "dcp_kv_cache_interleave_size": 1,
        "cp_kv_cache_interleave_size": 1,
    },
    "Rayloom has no expert parallelism": {
        "enable_expert_parallel": False,
        "enable_ep_weight_filter": False,
        "all2all_backend": "allgather_reducescatter",
        "enable_dbo": False,
        "ubatch_size": 0,
        "dbo_decode_token_threshold": 32,
        "dbo_prefill_token_threshold": 512,
        "enable_elastic_ep": False,
        "elastic_ep_max_dp_size": None,
        "enable_eplb": False,
        "eplb_config": None,
        "expert_placement_strategy": "linear",
    },
    "Rayloom has no data-parallel ranks, so set engine_replicas for more engines": {
        "data_parallel_size": 1,
        "data_parallel_rank": 0,
        "data_parallel_start_rank": 0,
        "data_parallel_size_local": 1,
        "data_parallel_address": "127.0.0.1",
        "data_parallel_rpc_port": None,
        "data_parallel_backend": ("mp", "ray"),
        "data_parallel_hybrid_lb": False,
        "data_parallel_external_lb": False,
        "data_parallel_multi_port_external_lb": False,
        "data_parallel_supervisor_port": 9256,
        "dp_supervisor_probe_interval_s": 5,
        "dp_supervisor_probe_timeout_s": 5,
        "dp_supervisor_probe_failure_threshold": 3,
        "dp_sync_interval": 16,
        "disable_nccl_for_dp_synchronization": _EITHER,
    },
    "Rayloom has no launcher but Ray, so use a Ray cluster for several nodes": {
        "distributed_executor_backend": ("uni", "mp", "ray"),
        "nnodes": 1,
        "node_rank": 0,
        "master_addr": "127.0.0.1",
        "master_port": 29501,
        "headless": False,
    },
    "Rayloom has no flag to pick GPUs, so set CUDA_VISIBLE_DEVICES": {"device_ids": None},
    "Rayloom has no NUMA binding": {
        "numa_bind": False,
        "numa_bind_nodes": [],
        "numa_bind_cpus": [],
    },
    "Rayloom has no settings for recovery but max_retries and recovery_timeout_s": {
        "enable_fault_tolerance": _EITHER,
        "fault_tolerance_config": None,
    },
    # Memory
    "Rayloom keeps the KV of all layers in one dtype, with no scales": {
        "kv_cache_dtype_skip_layers": [],
        "calculate_kv_scales": False,
    },
    "Rayloom has no settings for its KV cache's hashing or sharing": {
        "prefix_caching_hash_algo": ("sha256", "builtin"),
        "prefix_cache_retention_interval": 0,
        "prefix_match_unit": None,
        "kv_sharing_fast_prefill": False,
        "swa_bounded_replay": _EITHER,
        "disable_hybrid_kv_cache_manager": _EITHER,
    },
    "Rayloom cannot offload weights to the host": {
        "cpu_offload_gb": 0,
        "cpu_offload_params": [],
        "offload_backend": "auto",
        "offload_group_size": 0,
        "offload_num_in_group": 1,
        "offload_prefetch_step": 1,
        "offload_params": [],
    },
    "KV is offloaded only to host memory and to the cluster's own store": {
        "kv_offloading_backend": "native",
    },
    "Rayloom cannot pass KV or embeddings between servers": {
        "kv_transfer_config": None,
        "kv_events_config": None,
        "ec_transfer_config": None,
        "ec_manager_config": None,
        "mm_encoder_only": False,
        "enable_scale_out": False,
    },
    # Steps
    "Rayloom cannot turn chunked prefill off": {
        "enable_chunked_prefill": True,
        "disable_chunked_mm_input": False,
    },
    "Rayloom cannot stop planning a step ahead": {"async_scheduling": True},
    "Rayloom has no limits on a step but max_num_seqs and max_num_batched_tokens": {
        "max_num_scheduled_tokens": SameAs("max_num_batched_tokens"),
        "max_num_active_seqs": SameAs("max_num_seqs"),
        "max_num_partial_prefills": 1,
        "max_long_partial_prefills": 1,
        "long_prefill_token_threshold": 0,
        "long_prefill_token_threshold_adaptive": False,
        "scheduler_reserve_full_isl": True,
        "watermark": 0,
        "prefill_schedule_interval": 1,
        "num_scheduler_steps": 1,
        "performance_mode": "balanced",
    },
    "Rayloom has no limits on its queue but max_queue_length and max_open_choices": {
        "max_num_queued_reqs": None,
        "max_num_queued_tokens": None,
    },
    "Rayloom reports on speculation only in its metrics": {
        "per_request_spec_decode_metrics": "none",
    },
    "Rayloom has no choice of kernels but gpu_kernels": {
        "attention_backend": "auto",
        "attention_config": None,
        "kernel_config": None,
        "ir_op_priority": None,
        "moe_backend": "auto",
        "linear_backend": "auto",
        "sparse_indexer_topk_backend": "auto",
        "enable_flashinfer_autotune": False,
        "disable_cascade_attn": _EITHER,
        "mm_encoder_attn_backend": None,
    },
    "Rayloom has no settings for compilation or graphs but enforce_eager": {
        "compilation_config": None,
        "optimization_level": 2,
        "cudagraph_capture_sizes": [],
        "max_cudagraph_capture_size": None,
    },
    "Rayloom has no log-probabilities but the model's raw ones": {"logprobs_mode": "raw_logprobs"},
    "Rayloom has no other samplers, and no watermarks": {
        "use_fp64_gumbel": False,
        "enable_trace_replay": False,
        "watermark_config": None,
    },
    "Rayloom cannot return a step's inner values": {
        "enable_return_routed_experts": False,
        "return_sampling_mask": False,
        "aux_output_config": None,
    },
    # Inputs
    "Rayloom takes no embeddings as input": {
        "enable_prompt_embeds": False,
        "enable_mm_embeds": False,
    },
    "Rayloom reads no images from local files": {"allowed_local_media_path": None},
    "Rayloom takes no video": {"video_pruning_rate": 0, "video_pruning_method": "evs"},
    "Rayloom lets a request's mm_processor_kwargs make images smaller, and never larger": {
        "trust_request_mm_kwargs": _EITHER,
    },
    "Rayloom has no such setting for how images are prepared or encoded": {
        "media_io_kwargs": None,
        "mm_processor_cache_gb": (4, 0),
        "mm_processor_cache_type": "lru",
        "disable_mm_preprocessor_cache": _EITHER,
        "mm_hasher_algorithm": "blake3",
        "mm_shm_cache_max_object_size_mb": 128,
        "mm_encoder_attn_dtype": None,
        "mm_encoder_fp8_scale_path": None,
        "mm_encoder_fp8_scale_save_path": None,
        "mm_encoder_fp8_scale_save_margin": 1.5,
        "interleave_mm_strings": False,
        "skip_mm_profiling": False,
        "mm_tensor_ipc": "direct_rpc",
        "mm_processor_device": ("auto", "cpu"),
        "mm_ipc_gpu_memory_gb": 0,
        "mm_device_do_normalize": True,
    },
    # Chats
    "Rayloom takes no chat template from a request": {"trust_request_chat_template": False},
    "Rayloom has no setting for the form of a chat's messages": {
        "chat_template_content_format": "auto",
        "response_role": "assistant",
        "exclude_tools_when_tool_choice_none": False,
    },
    "Rayloom has no settings for tools but tool_call_parser": {
        "tool_strict_level": "auto",
        "tool_server": None,
    },
    "Rayloom has no settings for reasoning but reasoning_parser": {
        "enable_reasoning": True,
        "reasoning_config": None,
    },
    "Rayloom has no back end for structured output but llguidance": {
        "structured_outputs_config": ({"backend": "auto"}, {"backend": "guidance"}),
        "guided_decoding_backend": ("auto", "guidance"),
    },
    # HTTP
    "Rayloom has no server-wide form of this, so ask for it in each request": {
        "return_tokens_as_token_ids": False,
        "enable_force_include_usage": False,
    },
    "Rayloom has no such addition to its replies": {
        "enable_per_request_metrics": False,
        "enable_request_id_headers": False,
        "sse_keep_alive_interval": 0,
        "fingerprint_mode": ("full", "none"),
        "fingerprint_value": None,
    },
    "Rayloom cannot hold a stream's tokens back": {"stream_interval": 1},
    "Rayloom has no such route": {
        "enable_server_load_tracking": False,
        "enable_tokenizer_info_endpoint": False,
        "cohere_is_reasoning_model": _EITHER,
        "cohere_format": "cmd4",
        "anthropic_disabled_thinking_effort": "auto",
    },
    "Rayloom has no settings for /docs": {
        "disable_fastapi_docs": False,
        "enable_offline_docs": _EITHER,
    },
    "Rayloom has no API server processes, so set ingress_replicas": {
        "api_server_count": 1,
        "renderer_num_workers": 1,
        "disable_frontend_multiprocessing": _EITHER,
    },
    "Rayloom speaks only HTTP over TCP": {"grpc": False, "grpc_port": None, "uds": None},
    "Rayloom has TLS only in `rayloom serve`, so on a cluster end it at the load balancer": {
        "ssl_keyfile": None,
        "ssl_certfile": None,
        "ssl_ca_certs": None,
        "enable_ssl_refresh": False,
        "ssl_cert_reqs": 0,
        "ssl_ciphers": None,
    },
    "Rayloom has no path prefix, so put a proxy in front of it": {"root_path": "/"},
    "Rayloom has no CORS settings but allowed_origins": {
        "allow_credentials": False,
        "allowed_methods": ["*"],
        "allowed_headers": ["*"],
    },
    "Rayloom has no limits on headers to set": {
        "h11_max_incomplete_event_size": 4 * 2**20,
        "h11_max_header_count": 256,
    },
    # Logs and metrics
    "Rayloom logs no request's text, and has no flag for its lines but enable_log_requests": {
        "disable_log_requests": True,
        "enable_log_outputs": False,
        "enable_log_deltas": _EITHER,
        "disable_uvicorn_access_log": _EITHER,
    },
    "Rayloom has no such setting for its log": {
        "logging_config": None,
        "log_config_file": None,
        "log_error_stack": _EITHER,
        "aggregate_engine_logging": _EITHER,
        "enable_logging_iteration_details": False,
        "fail_on_environ_validation": False,
        "jit_monitor_mode": "warn",
        "jit_monitor_verbose": False,
    },
    "Rayloom has no optional metrics": {
        "show_hidden_metrics_for_version": None,
        "kv_cache_metrics": False,
        "kv_cache_metrics_sample": 0.01,
        "custom_histogram_buckets": None,
        "cudagraph_metrics": False,
        "enable_mfu_metrics": False,
    },
    "Rayloom has no profiler, and no traces but those of otlp_traces_endpoint": {
        "collect_detailed_traces": [],
        "enable_layerwise_nvtx_tracing": False,
        "ray_workers_use_nsight": False,
        "profiler_config": None,
    },
}


class Lack(NamedTuple):
    message: str
    harmless_values: tuple[Any, ...]


LACKING = {
    name: Lack(message, values if type(values) is tuple else (values,))
    for message, flags in _LACKS.items()
    for name, values in flags.items()
}

# A flag's value that stands for a value of another key.
IMPLYING = {
    ("task", "generate"): ("runner", "generate"),
    ("task", "embed"): ("convert", "embed"),
    ("task", "classify"): ("convert", "classify"),
    ("task", "score"): ("convert", "classify"),
    ("enable_reasoning", "false"): ("reasoning_parser", "none"),
}

# These are taken at any value, with a note that says why they change nothing.
WITHOUT_EFFECT = {
    "seed": "only a request's own seed makes it repeatable",
    "swap_space": "kv_offloading_size sets the host memory for KV",
    "max_cpu_loras": "an adapter is read from its file when it is swapped in",
    "max_seq_len_to_capture": "graphs serve any length",
    "log_level": "the log has no level to choose",
    "uvicorn_log_level": "the log has no level to choose",
    "disable_access_log_for_endpoints": "GET requests are never logged",
    "max_log_len": "prompts are not logged",
}

# Other names for keys of ours.
RENAMED = {
    "shutdown_timeout": "shutdown_timeout_s",
    "device_memory_utilization": "gpu_memory_utilization",
    "kv_cache_memory": "kv_cache_memory_bytes",
}

# Other spellings of their values.
VALUE_ALIASES: dict[str, dict[str, Any]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "kv_cache_dtype": {"fp8_e4m3": "fp8", "half": "float16"},
    "quantization": {"none": None},
    "load_format": {"hf": "auto"},
    "model_impl": {"vllm": "auto"},
    "max_model_len": {"auto": None, "-1": None},
    "max_logprobs": {"-1": 2**31},
}

# The keys whose numbers may end in a multiplier, as in 32k.
WITH_MULTIPLIERS = ("max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes")

# Its count of images is our `max_images`.
MEDIA_LIMITS = "limit_mm_per_prompt"

# Each of these is a field of `speculative_config`.
SPECULATION_FIELDS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
    "speculative_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
}

SHORT_FLAGS = {
    "quantization": "-q",
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "decode_context_parallel_size": "-dcp",
    "prefill_context_parallel_size": "-pcp",
    "data_parallel_size": "-dp",
    "data_parallel_rank": "-dpn",
    "data_parallel_start_rank": "-dpr",
    "data_parallel_size_local": "-dpl",
    "data_parallel_address": "-dpa",
    "data_parallel_rpc_port": "-dpp",
    "data_parallel_backend": "-dpb",
    "data_parallel_hybrid_lb": "-dph",
    "data_parallel_external_lb": "-dpe",
    "data_parallel_multi_port_external_lb": "-dpm",
    "enable_expert_parallel": "-ep",
    "nnodes": "-n",
    "node_rank": "-r",
    "api_server_count": "-asc",
    "speculative_config": "-sc",
    "diffusion_config": "-dc",
    "compilation_config": "-cc",
    "attention_config": "-ac",
    "optimization_level": "-O",
}

NAMES = (*LACKING, *WITHOUT_EFFECT, *RENAMED, *SPECULATION_FIELDS, MEDIA_LIMITS)
