"""What to tell a user about each option of `vllm serve` that sets nothing here. It follows vLLM 0.36."""

from fnmatch import fnmatchcase
from typing import Any, NamedTuple


class Needless(NamedTuple):
    """An option whose effect is the server's behaviour already, or is only a matter of speed."""

    reason: str
    values: tuple[Any, ...] = ()
    """The values of which that is true. With none listed, it is true of all."""


_SWITCH, _ON = (True, False), (True,)
_ALWAYS_ON = "it is always on"
_FROM_TEMPLATE = "the form is read from the model's chat template"
_AUTOMATIC = "the server chooses this itself"
_QUIET = "requests are logged only with log_format json, and never with their text"
_ANY_RANK = "adapters of any rank need no switch"
_TEXT = "the models read only text"
_GENERATES = "every model here generates"

NEEDLESS = {
    "enable_prefix_caching": Needless(_ALWAYS_ON, _ON),
    "enable_chunked_prefill": Needless(_ALWAYS_ON, _ON),
    "enable_auto_tool_choice": Needless(_ALWAYS_ON, _ON),
    "enable_request_id_headers": Needless(_ALWAYS_ON, _ON),
    "enable_prompt_tokens_details": Needless(_ALWAYS_ON, _ON),
    "tool_call_parser": Needless(_FROM_TEMPLATE),
    "reasoning_parser": Needless(_FROM_TEMPLATE),
    "chat_template_content_format": Needless("a template gets each turn as text", ("auto", "string")),
    "tokenizer_mode": Needless("the model's own tokenizer is used", ("auto", "hf", "slow")),
    "config_format": Needless("config.json is read", ("auto", "hf")),
    "model_impl": Needless(_AUTOMATIC, ("auto", "vllm")),
    "runner": Needless(_GENERATES, ("auto", "generate")),
    "task": Needless(_GENERATES, ("auto", "generate")),
    "convert": Needless(_GENERATES, ("auto", "none")),
    "response_role": Needless("answers are the assistant's", ("assistant",)),
    "language_model_only": Needless(_TEXT, _SWITCH),
    "trust_remote_code": Needless("a checkpoint's own code is never run", _SWITCH),
    "scheduling_policy": Needless("a request's priority always applies", ("priority",)),
    "max_logprobs": Needless("a request may ask for 20", (20, "20")),
    "pipeline_parallel_size": Needless("a replica has one stage", (1, "1")),
    "cpu_offload_gb": Needless("nothing is offloaded", (0, "0")),
    "swap_space": Needless("a preempted sequence is recomputed"),
    "async_scheduling": Needless(_AUTOMATIC, _SWITCH),
    "disable_custom_all_reduce": Needless(_AUTOMATIC, _SWITCH),
    "disable_frontend_multiprocessing": Needless(_AUTOMATIC, _SWITCH),
    "distributed_executor_backend": Needless(_AUTOMATIC, ("mp", "ray", "uni")),
    "block_size": Needless("the server chooses the size of its KV pages"),
    "guided_decoding_backend": Needless(_AUTOMATIC),
    "num_scheduler_steps": Needless(_AUTOMATIC),
    "max_seq_len_to_capture": Needless(_AUTOMATIC),
    "enable_lora": Needless(_ANY_RANK, _SWITCH),
    "max_lora_rank": Needless(_ANY_RANK),
    "max_cpu_loras": Needless("an adapter is read from its folder when it is needed"),
    "disable_log_requests": Needless(_QUIET, _SWITCH),
    "disable_uvicorn_access_log": Needless(_QUIET, _SWITCH),
    "max_log_len": Needless(_QUIET),
    "disable_log_stats": Needless("statistics are in /metrics, and never in the log", _SWITCH),
    "uvicorn_log_level": Needless("only warnings and errors are logged", ("info", "warning", "error")),
}  # fmt: skip

ON_BY_DEFAULT = {"enable_prefix_caching", "enable_chunked_prefill"}
"""Turning off any other switch that sets nothing here asks for nothing."""

# Each advice, with the options that get it. The first match counts.
_INSTEAD = {
    "tenants never share the cache, and a request's cache_salt divides it further": "enable_prefix_caching",
    "raise --chunk-size": "enable_chunked_prefill",
    "set --chunk-size, which limits the prompt tokens of a step": """
        long_prefill_* max_num_scheduled_tokens max_num_partial_prefills max_long_partial_prefills""",
    "use --max-num-seqs": "max_num_active_seqs",
    "use --max-queue, which counts the requests that wait in each replica": "max_num_queued_*",
    "a request's priority always applies; to serve in order of arrival, give all keys one priority":
        "scheduling_policy",
    "leave it out; requests are ordered by their priority and their deadline_ms": """
        scheduler_* watermark prefill_schedule_interval *prefill_hold* cache_aware_admission_*
        async_scheduling_depth performance_mode""",
    "use --tensor-parallel-size within a node, and replicas across nodes": """
        pipeline_parallel_size pp_* *_context_parallel_size dcp_* cp_kv_cache_* enable_hc_sp""",
    "use --tensor-parallel-size, which divides the experts too": """
        enable_expert_parallel enable_ep_* all2all_* *elastic_ep* *eplb* expert_placement_strategy""",
    "join the nodes in a Ray cluster, and give --address; -dp sets the number of replicas": """
        master_* nnodes node_rank headless* data_parallel_* dp_* *distributed_* disable_nccl_*""",
    "leave it out; Ray Serve replaces a failed replica, and --stall-seconds says when one has hung":
        "*fault_tolerance* watchdog_config",
    "set CUDA_VISIBLE_DEVICES": "device_ids",
    "start the command under numactl": "numa_bind*",
    "use --precision int8 or int4 to fit the model; it stays on the GPU": "cpu_offload_* offload_*",
    "use --kv-cache-tokens or --gpu-memory-utilization": """
        kv_cache_memory* num_gpu_blocks_override enable_extensible_kv_cache""",
    "leave it out, since each replica does its own prefill and keeps its KV cache to itself": """
        kv_transfer_config kv_events_config kv_offloading_* max_*_kv_loads* ec_* tokens_only enable_scale_out
        enable_prompt_token_ids""",
    "leave it out, since the prefix cache has no options": "prefix_*",
    "use --precision, or let `mercury optimize` choose one for each layer": """
        quantization_config allow_deprecated_quantization""",
    "leave it out, since --kv-cache-dtype applies to every layer":
        "kv_cache_dtype_skip_layers calculate_kv_scales",
    "set HF_HOME": "download_dir",
    "set HF_TOKEN": "hf_token",
    "use --revision, which applies to all of a model's files": "code_revision tokenizer_revision",
    "put the tokenizer's files in the model's folder, as transformers saves them": "tokenizer tokenizer_mode",
    "send token ids to /v1/completions, or use Engine from Python": "skip_tokenizer_init",
    "edit config.json in a copy of the model": """
        hf_overrides hf_config_path config_format rope_* disable_sliding_window""",
    "leave it out, since the server has its own code for each family in docs/models.md": """
        model_impl model_class_overrides worker_*cls io_processor_plugin additional_config endpoint_plugin_*""",
    "leave it out; safetensors are read from a folder, the hub, or an s3:// or gs:// URL": """
        *safetensors* model_loader_extra_config ignore_patterns pt_load_map_location use_tqdm_on_load
        release_weight_page_cache max_parallel_loading_workers model_share_config""",
    "restart with the new model, since weights do not change while serving": "weight_transfer_config",
    "set --min-replicas 0, which frees the GPUs of an idle model": """
        *sleep_* enable_cumem_allocator enable_nccl_comm_suspend checkpoint_prepare_on_startup""",
    f"leave it out, since {_TEXT}": """
        mm_* *_mm_* *media_* video_* encoder_cache_size enable_prompt_embeds enable_shm_tensor_arena
        enable_tower_connector_lora""",
    "leave it out; /v1/decisions classifies, and there are no embeddings": """
        task runner convert *pooler_config enable_flash_late_interaction max_lora_cls_labels""",
    "leave it out, since no model here has such layers": """
        *mamba* *replayssm* gdn_* kda_* engram_config sparse_indexer_* swa_* kv_sharing_*
        disable_hybrid_kv_cache_manager""",
    "leave it out; --lora-modules serves an adapter as it was saved": "*lora*",
    "use --backend or --kernels, which choose all the kernels at once": """
        attention_* moe_backend linear_backend kernel_config ir_op_priority monokernel enable_flashinfer_*
        disable_cascade_attn""",
    "leave it out, since the server chooses which graphs to capture; --enforce-eager turns them off":
        "*cudagraph_capture_size* cuda_graph_sizes",
    "leave it out, since the server overlaps and divides its work itself": """
        enable_dbo dbo_* ubatch_size enable_batch_sharded_sampling renderer_num_workers stream_interval""",
    "send block_size and steps or quality in requests": "diffusion_config",
    "send logit_bias or allowed_token_ids in requests": "logits_processor* masked_token_ids",
    "leave it out; a request may ask for 20 of the model's own logprobs": "max_logprobs logprobs_mode",
    "leave it out, since the sampler has no such option": """
        use_fp64_gumbel enable_trace_replay watermark_config return_sampling_mask""",
    "leave it out, since replies have no such field": """
        enable_return_routed_experts aux_output_config return_tokens_as_token_ids fingerprint_* response_role
        *per_request_*metrics""",
    "send stream_options.include_usage in requests": "enable_force_include_usage",
    "use --chat-template, or --default-chat-template-kwargs for its variables": """
        trust_request_chat_template chat_template_con* reasoning_effort_map anthropic_*""",
    f"leave it out, since {_FROM_TEMPLATE}": "*_parser_plugin reasoning_config cohere_*",
    "leave it out; callers send their own tools, and choose with tool_choice and strict": """
        tool_server tool_strict_level exclude_tools_when_tool_choice_none""",
    "use --log-format json, which logs each request, though never its text": "enable_log_*",
    "use --log-format and --log-file; the levels are fixed": """
        logging_config log_level log_config_file log_error_stack uvicorn_log_level aggregate_engine_logging
        disable_access_log_* enable_logging_*""",
    "read /metrics, or set --otlp-endpoint for traces; neither has options": """
        *_metrics* custom_histogram_buckets collect_detailed_traces enable_server_load_tracking""",
    "leave it out, and start the command under your profiler": """
        profiler_config ray_workers_use_nsight enable_layerwise_nvtx_tracing jit_monitor_*""",
    "use --allowed-origins, which allows the API's methods and any header, but no cookies": """
        allow_credentials allowed_methods allowed_headers""",
    "leave it out; --lite always applies a renewed certificate, and on Ray that takes a restart":
        "enable_ssl_refresh",
    "put a proxy in front, or use content_filter's hook": "middleware",
    "put a proxy in front for this": "ssl_ciphers h11_* sse_keep_alive_interval",
    "leave it out, and block /openapi.json and / at your proxy": "disable_fastapi_docs",
    "leave it out; the API is described at /openapi.json": "enable_offline_docs",
    "use /tokenize, which --max-body-bytes limits": "enable_tokenizer_info_endpoint max_tokenize_tokens",
    "use --host and --port, which serve HTTP": "uds grpc*",
    "set gateways": "api_server_count",
    "leave it out, since of vLLM's variables only VLLM_API_KEY is read": "fail_on_environ_validation",
}  # fmt: skip


def advice_for(name: str) -> str | None:
    """Returns what to do instead, or None if the name is not one of vLLM's."""
    matches = (
        advice
        for advice, patterns in _INSTEAD.items()
        if any(fnmatchcase(name, pattern) for pattern in patterns.split())
    )
    return next(matches, None)
