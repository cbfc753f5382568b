"""Fields that change a reply on a well-known server or API, and that a route here cannot honour.

Each has its neutral values, which ask for nothing and so are accepted. A field that only tunes one
of these, such as `mirostat_tau`, has no effect by itself and is ignored like an unknown one.
"""

from msgspec import Struct

from kvgrove.api.http.body import Unsupported

_OPENAI: Unsupported = {
    "audio": (),
    "background": (False,),
    "context_management": ([], {}),
    "conversation": (),
    "modalities": (["text"], []),
    "moderation": (),
    "personality": (),
    "web_search_options": (),
}

_ANTHROPIC: Unsupported = {
    "compaction": (),
    "container": (),
    "mcp_servers": ([],),
    "resumption": ({"type": "disabled"},),
    "thread": (),
}

_VLLM: Unsupported = {
    "add_special_tokens": (False,),
    "allowed_token_ids": ([],),
    "bad_words": ([],),
    "chat_template": (),
    "documents": ([],),
    "enable_response_messages": (False,),
    "guided_choice": ([],),
    "guided_grammar": ("",),
    "guided_regex": ("",),
    "guided_whitespace_pattern": (),
    "include_stop_str_in_output": (False,),
    "kv_transfer_params": ({},),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "min_tokens": (0,),
    "previous_input_messages": ([],),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repetition_detection": ({},),
    "return_prompt_text": (False,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "structural_tag": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
}

_SGLANG: Unsupported = {
    "custom_logit_processor": (),
    "custom_params": ({},),
    "ebnf": ("",),
    "input_ids": (),
    "lora_path": (),
    "max_new_tokens": (),
    "min_new_tokens": (0,),
    "no_stop_trim": (False,),
    "regex": ("",),
    "return_hidden_states": (False,),
    "return_meta_info": (False,),
    "return_prompt_token_ids": (False,),
    "return_routed_experts": (False,),
    "return_sampling_mask": (False,),
    "separate_reasoning": (True,),
    "session_params": ({},),
    "stop_regex": ("", []),
    "stream_reasoning": (True,),
    "task": (),
    "watermark": ({}, {"enabled": False}),
}

_LLAMA_CPP: Unsupported = {
    "adaptive_target": (-1,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar": ("",),
    "lora": ([],),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n_cmpl": (1,),
    "n_indent": (0,),
    "n_probs": (0,),
    "parse_tool_calls": (True,),
    "post_sampling_probs": (False,),
    "preserved_tokens": ([],),
    "reasoning_budget_message": ("",),
    "reasoning_format": ("auto", "deepseek"),
    "response_fields": ([],),
    "return_tokens": (False,),
    "samplers": ([],),
    "t_max_predict_ms": (-1, 0),
    "tfs_z": (1,),
    "thinking_forced_open": (False,),
    "top_n_sigma": (-1, 0),
    "typical_p": (1,),
    "xtc_probability": (0,),
}

# Arguments of transformers' `generate`, which its own server and others built on it take.
_TRANSFORMERS: Unsupported = {
    "bad_words_ids": ([],),
    "generation_config": ("", {}),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "penalty_alpha": (0,),
}

# Some of our routes honour these. The others would otherwise drop them in silence.
_OTHER_DIALECTS: Unsupported = {
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "echo": (False,),
    "function_call": ("auto", "none"),
    "functions": ([],),
    "guided_json": (),
    "include_reasoning": (True,),
    "instructions": ("",),
    "json_schema": (),
    "logprobs": (False,),
    "output_config": ({},),
    "output_format": (),
    "parallel_tool_calls": (True,),
    "previous_response_id": (),
    "reasoning_budget_tokens": (-1,),
    "response_format": ({"type": "text"}, {}),
    "structured_outputs": ({},),
    "suffix": ("",),
    "system": ("", []),
    "text": ({}, {"format": {"type": "text"}}),
    "thinking_budget": (-1,),
    "thinking_budget_tokens": (-1,),
    "thinking_token_budget": (-1,),
    "tool_choice": ("auto", "none"),
    "tools": ([],),
    "top_logprobs": (0,),
}


def refused_fields(shape: type[Struct]) -> dict[str, tuple[object, ...]]:
    """All of these that a route's body does not have as its own."""
    tables = (_OPENAI, _ANTHROPIC, _VLLM, _SGLANG, _LLAMA_CPP, _TRANSFORMERS, _OTHER_DIALECTS)
    own = set(shape.__struct_fields__)
    return {name: values for table in tables for name, values in table.items() if name not in own}
