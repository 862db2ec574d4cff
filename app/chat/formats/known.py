"""The syntaxes that Tailrace reads. A new one is one more entry here."""

# DeepSeek spells its markers with wide bars.
# ruff: noqa: RUF001

from dataclasses import replace

from .literals import GEMMA_QUOTE, LiteralArguments
from .syntax import CallSyntax, ThoughtSyntax
from .tags import TagArguments

THINK = ThoughtSyntax("<think>", "</think>")
THOUGHTS = (
    ThoughtSyntax("[THINK]", "[/THINK]", recurs=True),
    ThoughtSyntax("<|channel>thought", "<channel|>", recurs=True),
    ThoughtSyntax("<seed:think>", "</seed:think>"),
    ThoughtSyntax("<mm:think>", "</mm:think>"),
    ThoughtSyntax("<think:opensource>", "</think:opensource>"),
    ThoughtSyntax("<|inner_prefix|>", "<|inner_suffix|>"),
    ThoughtSyntax("◁think▷", "◁/think▷"),
    ThoughtSyntax(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        wrappers=("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    ),
    ThoughtSyntax(
        "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", wrappers=("[END FINAL RESPONSE]",)
    ),
    THINK,
)

# JSON objects that hold the name.
_OBJECT = '{"name": "{name}", "arguments": '
_COHERE = '"tool_name": "{name}", "parameters": '


def _json_list(name: str, start: str, end: str = "") -> CallSyntax:
    return CallSyntax(
        name, _OBJECT, tail="}", start=f"{start}[", between=", ", end=f"]{end}", objects=True
    )


HERMES = CallSyntax(
    "Hermes", f"<tool_call>\n{_OBJECT}", tail="}\n</tool_call>", between="\n", objects=True
)
_LLAMA = CallSyntax(
    "Llama 3",
    '{"name": "{name}", "parameters": ',
    tail="}",
    start="<|python_tag|>",
    between="; ",
    bare="{",
    objects=True,
)
_MISTRAL_LIST = _json_list("Mistral list", "[TOOL_CALLS]")
_OBJECTS = (
    replace(_json_list("Granite", "<|tool_call|>"), other_closers=("<|/tool_call|>",)),
    _json_list("Apriel", "<tool_calls>", "</tool_calls>"),
    _json_list("Nemotron", "<TOOLCALL>", "</TOOLCALL>"),
    CallSyntax("GigaChat 3.1", f"<|function_call|>{_OBJECT}", tail="}", between=None, objects=True),
    CallSyntax(
        "GigaChat 3",
        f"<|message_sep|>\n\nfunction call<|role_sep|>\n{_OBJECT}",
        tail="}",
        between=None,
        objects=True,
    ),
    CallSyntax(
        "Apertus",
        '{"{name}": ',
        tail="}",
        start="<|tools_prefix|>[",
        between=", ",
        end="]<|tools_suffix|>",
    ),
    CallSyntax(
        "Command A",
        '{"tool_call_id": "{index}", ' + _COHERE,
        tail="}",
        start="<|START_ACTION|>[\n    ",
        between=",\n    ",
        end="\n]<|END_ACTION|>",
    ),
    CallSyntax(
        "Command R",
        "{" + _COHERE,
        tail="}",
        start="Action:\n```json\n[\n    ",
        between=",\n    ",
        end="\n]```",
    ),
)

# Markers around the name, and then JSON.
_MISTRAL_HEADS = (
    "[TOOL_CALLS]{name}[ARGS]",
    "[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]",
    "[TOOL_CALLS]{name}",
)
_MISTRAL = CallSyntax("Mistral", _MISTRAL_HEADS[0], other_heads=_MISTRAL_HEADS[1:])
_DEEPSEEK = CallSyntax(
    "DeepSeek V3.1",
    "<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>",
    tail="<｜tool▁call▁end｜>",
    start="<｜tool▁calls▁begin｜>",
    end="<｜tool▁calls▁end｜>",
)
_NAMED = (
    CallSyntax("Mistral with ids", _MISTRAL_HEADS[1], other_heads=_MISTRAL_HEADS[::2]),
    _DEEPSEEK,
    replace(
        _DEEPSEEK,
        name="DeepSeek R1",
        head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n",
        tail="\n```<｜tool▁call▁end｜>",
        between="\n",
    ),
    CallSyntax(
        "Kimi",
        "<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>",
        other_heads=(
            "<|tool_call_begin|>functions.{name}<|tool_call_argument_begin|>",
            "<|tool_call_begin|>{name}:{index}<|tool_call_argument_begin|>",
        ),
        tail="<|tool_call_end|>",
        start="<|tool_calls_section_begin|>",
        end="<|tool_calls_section_end|>",
    ),
    CallSyntax("Functionary", "<function={name}>", tail="</function>"),
    CallSyntax("tagged name", "<tool_call>{name} ", tail="</tool_call>", between="\n"),
)


def _function_tags(name: str, tag: str, pad: str) -> CallSyntax:
    ends = "</function>", f"</{tag}>"
    return CallSyntax(
        name,
        f"<{tag}>\n<function={{name}}>\n",
        TagArguments("<parameter={key}>", "</parameter>", ends, pad),
        tail="\n".join(ends),
        between="\n",
        other_heads=("<function={name}>",),
    )


def _invoke_tags(name: str, section: str, prefix: str = "", attribute: str = "") -> CallSyntax:
    key, ends = f'<{prefix}parameter name="{{key}}"{attribute}>', (f"</{prefix}invoke>",)
    return CallSyntax(
        name,
        f'<{prefix}invoke name="{{name}}">\n',
        TagArguments(key, f"</{prefix}parameter>", (*ends, f"</{section}>")),
        tail=f"{ends[0]}\n",
        start=f"<{section}>\n",
        end=f"</{section}>",
    )


def _key_tags(name: str, space: str) -> CallSyntax:
    key = f"<arg_key>{{key}}</arg_key>{space}<arg_value>"
    arguments = TagArguments(key, "</arg_value>", ("</tool_call>",), after=space)
    return CallSyntax(name, f"<tool_call>{{name}}{space}", arguments, "</tool_call>", between=space)


_TAGS = (
    _function_tags("Qwen XML", "tool_call", pad="\n"),
    _function_tags("Seed", "seed:tool_call", pad=""),
    _key_tags("GLM 4.5", "\n"),
    _key_tags("GLM 4.7", ""),
    _invoke_tags("MiniMax", "minimax:tool_call"),
    _invoke_tags("DeepSeek V3.2", "｜DSML｜function_calls", "｜DSML｜", ' string="{string}"'),
    _invoke_tags("DeepSeek V4", "｜DSML｜tool_calls", "｜DSML｜", ' string="{string}"'),
    CallSyntax(
        "Hunyuan 3",
        "<tool_call:opensource>{name}<tool_sep:opensource>\n",
        TagArguments(
            "<arg_key:opensource>{key}</arg_key:opensource>\n<arg_value:opensource>",
            "</arg_value:opensource>",
            ("</tool_call:opensource>", "</tool_calls:opensource>"),
        ),
        tail="</tool_call:opensource>\n",
        start="<tool_calls:opensource>\n",
        end="</tool_calls:opensource>",
    ),
    CallSyntax(
        "MiniCPM 5",
        '<function name="{name}">',
        TagArguments('<param name="{key}">', "</param>", ("</function>",), after="", cdata=True),
        tail="</function>",
        between="\n",
    ),
)

_PYTHON = LiteralArguments("()", r"\(\s*(?:[\w.-]+\s*=|\))", "=", ", ", ("True", "False", "None"))
_LLAMA_PYTHON = CallSyntax(
    "Python",
    "{name}",
    _PYTHON,
    start="<|python_start|>[",
    between=", ",
    end="]",
    other_closers=("<|python_end|>",),
    bare="[",
)
_TAGGED_PYTHON = replace(_LLAMA_PYTHON, start="<|python_tag|>[")
_LITERALS = (
    CallSyntax(
        "LFM2",
        "{name}",
        _PYTHON,
        start="<|tool_call_start|>[",
        between=", ",
        end="]<|tool_call_end|>",
    ),
    CallSyntax(
        "Olmo 3",
        "{name}",
        replace(_PYTHON, constants=("true", "false", "null")),
        start="<function_calls>",
        between="\n",
        end="</function_calls>",
    ),
    CallSyntax(
        "Gemma 4",
        "<|tool_call>call:{name}",
        LiteralArguments("{}", r"\s*\{", ":", ",", quote=GEMMA_QUOTE),
        tail="<tool_call|>",
    ),
)

# Fine-tuned models often keep a syntax that their template no longer shows.
COMMON = (HERMES, _LLAMA, _MISTRAL_LIST, _MISTRAL, _LLAMA_PYTHON, _TAGGED_PYTHON)
CALLS = (*COMMON, *_OBJECTS, *_NAMED, *_TAGS, *_LITERALS)
