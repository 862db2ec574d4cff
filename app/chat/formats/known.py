"""The syntaxes that Tailrace reads. A new one is one more entry here."""

from .syntax import CallSyntax, ThoughtSyntax

THINK = ThoughtSyntax("<think>", "</think>")
THOUGHTS = (THINK,)

_OBJECT = '{"name": "{name}", "arguments": '

HERMES = CallSyntax(
    "Hermes", f"<tool_call>\n{_OBJECT}", tail="}\n</tool_call>", between="\n", objects=True
)
LLAMA = CallSyntax(
    "Llama 3",
    '{"name": "{name}", "parameters": ',
    tail="}",
    start="<|python_tag|>",
    between="; ",
    bare="{",
    objects=True,
)
MISTRAL_LIST = CallSyntax(
    "Mistral's list", _OBJECT, tail="}", start="[TOOL_CALLS][", between=", ", end="]", objects=True
)
MISTRAL = CallSyntax(
    "Mistral",
    "[TOOL_CALLS]{name}[ARGS]",
    other_heads=("[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]", "[TOOL_CALLS]{name}"),
)

# Fine-tuned models often keep a syntax that their template no longer shows.
COMMON = (HERMES, LLAMA, MISTRAL_LIST, MISTRAL)
CALLS = (*COMMON,)
