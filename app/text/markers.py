"""The strings with which chat models set thoughts and tool calls apart from their answers."""

THINK_START, THINK_END = "<think>", "</think>"
CALL_START, CALL_END = "<tool_call>", "</tool_call>"  # Hermes and Qwen
LLAMA_CALLS = "<|python_tag|>"
MISTRAL_CALLS, MISTRAL_ARGUMENTS = "[TOOL_CALLS]", "[ARGS]"

THOUGHT_MARKERS = (THINK_START, THINK_END)
CALL_MARKERS = (CALL_START, CALL_END, LLAMA_CALLS, MISTRAL_CALLS, MISTRAL_ARGUMENTS)
