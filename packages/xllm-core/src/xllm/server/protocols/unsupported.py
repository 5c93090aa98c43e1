"""Fields that change the output on OpenAI's, Anthropic's, vLLM's, SGLang's or llama.cpp's server.

A route refuses those that it does not implement, unless their value asks for nothing.
"""

from xllm.server.protocols.fields import Unsupported


def _refused(*names: str, instead: tuple[str, ...] = ()) -> dict[str, Unsupported]:
    return dict.fromkeys(names, Unsupported(instead=instead))


def _synonyms(*names: str) -> dict[str, Unsupported]:
    """Each protocol's name for one thing."""
    return _refused(*names, instead=names)


def _only(*neutral: object) -> Unsupported:
    return Unsupported(neutral)


_EVERYWHERE = {
    **_refused("lora_path", "lora", "input_embeds", "prompt_embeds", "mm_processor_kwargs"),
    **_refused("input_ids", "prompt_token_ids", "token_ids", instead=("prompt", "input")),
    **_synonyms("messages", "input", "prompt"),
    "truncate_prompt_tokens": _only(-1),
}

PROMPT = {
    **_EVERYWHERE,
    **_synonyms("system", "instructions"),
    **_synonyms("tools", "functions"),
    **_refused("chat_template", "chat_template_kwargs", "documents", "continue_final_message"),
    **_refused("media_io_kwargs", "images_config", "max_dynamic_patch", "min_dynamic_patch"),
    **_refused("mcp_servers", "container", "compaction", "task", "suffix"),
    **_refused(
        "thinking",
        "reasoning",
        "reasoning_effort",
        instead=("reasoning_effort", "reasoning", "thinking"),
    ),
    "enable_thinking": Unsupported((), instead=("chat_template_kwargs",)),
    "add_generation_prompt": _only(True),
    "add_special_tokens": _only(False),
    "web_search_options": _only(),
    # Nothing is stored, so the whole conversation comes with each request.
    **_refused(
        "previous_response_id",
        "conversation",
        "session_params",
        instead=("input", "messages"),
    ),
}
"""For routes that only build a prompt, to count or show its tokens."""

_STRUCTURED = ("response_format", "text", "output_config")

GENERATION = {
    **PROMPT,
    # Where the output ends
    **_synonyms("max_tokens", "max_completion_tokens", "max_output_tokens"),
    **_refused("max_new_tokens", "n_predict", instead=("max_tokens", "max_output_tokens")),
    **_synonyms("stop", "stop_sequences"),
    **_refused("no_stop_trim", instead=("include_stop_str_in_output",)),
    **_refused("include_stop_str_in_output", "stop_regex", "repetition_detection"),
    # Sampling
    **dict.fromkeys(("n", "best_of", "length_penalty", "typical_p", "tfs_z"), _only(1)),
    **_refused("logit_bias", "use_beam_search"),
    **_refused("allowed_token_ids", instead=("choice", "logit_bias")),
    **_refused("logits_processors", "custom_logit_processor", "custom_params", "vllm_xargs"),
    **_refused("top_a", "mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"),
    **_refused("watermark", "watermarking"),
    **dict.fromkeys(("beam_width", "num_return_sequences"), _only(0, 1)),
    "repeat_penalty": Unsupported((1,), instead=("repetition_penalty",)),
    # Structured output
    **_refused(*_STRUCTURED, "output_format", instead=_STRUCTURED),
    **_refused("structured_outputs", "guided_json", "json_schema", instead=_STRUCTURED),
    **_refused("regex", "guided_regex", instead=("regex",)),
    **_refused("choice", "guided_choice", instead=("choice",)),
    **_refused("grammar", "guided_grammar", "ebnf", instead=("grammar",)),
    **_refused("structural_tag", "guided_whitespace_pattern"),
    # What the reply holds
    **_synonyms("logprobs", "top_logprobs"),
    **_refused("prompt_logprobs", "echo", instead=("echo",)),
    **_refused("audio", "moderation", "background", "logprob_token_ids", "kv_transfer_params"),
    **_refused("return_hidden_states", "return_routed_experts", "return_sampling_mask"),
    **_refused("return_token_ids", "return_prompt_token_ids", "return_tokens_as_token_ids"),
    **_refused("return_prompt_text", "return_meta_info"),
    "modalities": _only([], ["text"]),
    "separate_reasoning": _only(True),
    "include_reasoning": _only(True),
}

RETRIEVAL = {
    **_EVERYWHERE,
    **_refused("output_dimension", instead=("dimensions",)),
    **_refused("top_k", instead=("top_n",)),
    **_refused("instruction", "instruct", instead=("instruction",)),
    **_refused("max_tokens_per_doc", "max_tokens_per_query", "max_chunks_per_doc"),
    "truncation_side": _only("right"),
    "truncation_direction": _only("right", "Right"),
    "rank_fields": _only([], ["text"]),
    "add_special_tokens": _only(True),
    "normalize": _only(),
    "use_activation": _only(True),
    "embed_dtype": _only("float32"),
    "endianness": _only("native", "little"),
}

SPEECH = {
    **_refused("include", "known_speaker_names", "known_speaker_references", "to_language"),
    **_refused("keywords", "hotwords", instead=("prompt",)),
    **_refused("languages", instead=("language",)),
    **_refused("max_completion_tokens", "use_beam_search", "top_p", "top_k", "min_p"),
    **_refused("repetition_penalty", "frequency_penalty", "presence_penalty"),
    "beam_size": _only("1"),
}
"""A form's values are text."""
