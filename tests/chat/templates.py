"""A small template for each syntax, and a model made of one and a tokenizer of bytes."""

import functools
import re

import tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tailrace.chat.events import Call, CallArguments, CallStart, Text, Thought
from tailrace.chat.formats.known import THINK
from tailrace.chat.formats.parser import Expected
from tailrace.chat.model import chat_model
from tailrace.config import EngineSettings
from tailrace.text.tokenizer import Tokenizer

JSON = "{{ f.arguments | tojson }}"
OBJECT = '{"name": "{{ f.name }}", "arguments": ' + JSON + "}"
COHERE = '"tool_name": "{{ f.name }}", "parameters": ' + JSON + "}"
RAW = "{{ v if v is string else v | tojson }}"


def each(text, comma=""):
    return (
        "{% for k, v in f.arguments.items() +%}"
        f"{text}{{{{ '' if loop.last else '{comma}' }}}}{{% endfor +%}}"
    )


def function_tags(tag, pad):
    value = each(f"<parameter={{{{ k }}}}>{pad}{RAW}{pad}</parameter>\n")
    return f"<{tag}>\n<function={{{{ f.name }}}}>\n{value}</function>\n</{tag}>"


def key_tags(space):
    value = each(f"<arg_key>{{{{ k }}}}</arg_key>{space}<arg_value>{RAW}</arg_value>{space}")
    return f"<tool_call>{{{{ f.name }}}}{space}{value}</tool_call>"


def invoke_tags(section, prefix="", typed=""):
    value = each(f'<{prefix}parameter name="{{{{ k }}}}"{typed}>{RAW}</{prefix}parameter>\n')
    call = f'<{prefix}invoke name="{{{{ f.name }}}}">\n{value}</{prefix}invoke>\n'
    return f"<{section}>\n", call, "", f"</{section}>"


HUNYUAN = key_tags("\n").replace("}}\n", "}}<tool_sep>\n", 1) + "\n"
HUNYUAN = "<tool_calls>\n", HUNYUAN, "", "</tool_calls>"
CDATA = "{% if v is string and '<' in v %}<![CDATA[{{ v }}]]>{% else %}" + RAW + "{% endif %}"
IS_STRING = ' string="{{ (v is string) | tojson }}"'
PYTHON = (
    "{{ f.name }}("
    + each("{{ k }}={{ [v] | string | trim('[]') if v is string else v }}", ", ")
    + ")"
)
DEEPSEEK = (
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
)

# What comes before the calls, each call, what stands between them, and what follows.
SYNTAXES = {
    "Hermes": ("", f"<tool_call>\n{OBJECT}\n</tool_call>", "\n", ""),
    "Llama 3": ("", OBJECT.replace('"arguments"', '"parameters"'), "; ", ""),
    "Mistral list": ("[TOOL_CALLS][", OBJECT, ", ", "]"),
    "Granite": ("<|tool_call|>[", OBJECT, ", ", "]"),
    "Apriel": ("<tool_calls>[", OBJECT, ", ", "]</tool_calls>"),
    "Nemotron": ("<TOOLCALL>[", OBJECT, ", ", "]</TOOLCALL>"),
    "GigaChat 3.1": ("", f"<|function_call|>{OBJECT}", None, ""),
    "GigaChat 3": ("", f"<|message_sep|>\n\nfunction call<|role_sep|>\n{OBJECT}", None, ""),
    "Apertus": ("<|tools_prefix|>[", '{"{{ f.name }}": ' + JSON + "}", ", ", "]<|tools_suffix|>"),
    "Command A": (
        "<|START_ACTION|>[\n    ",
        '{"tool_call_id": "{{ loop.index0 }}", ' + COHERE,
        ",\n    ",
        "\n]<|END_ACTION|>",
    ),
    "Command R": ("Action:\n```json\n[\n    ", "{" + COHERE, ",\n    ", "\n]```"),
    "Mistral": ("", "[TOOL_CALLS]{{ f.name }}[ARGS]" + JSON, "", ""),
    "Mistral with ids": ("", "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + JSON, "", ""),
    "DeepSeek V3.1": (
        DEEPSEEK[0],
        DEEPSEEK[1] + "{{ f.name }}<｜tool▁sep｜>" + JSON + DEEPSEEK[2],
        "",
        DEEPSEEK[3],
    ),
    "DeepSeek R1": (
        DEEPSEEK[0],
        DEEPSEEK[1]
        + "function<｜tool▁sep｜>{{ f.name }}\n```json\n{{ '' + f.arguments }}\n```"
        + DEEPSEEK[2],
        "\n",
        DEEPSEEK[3],
    ),
    "Kimi": (
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + JSON + "<|tool_call_end|>",
        "",
        "<|tool_calls_section_end|>",
    ),
    "Functionary": ("", "<function={{ f.name }}>" + JSON + "</function>", "", ""),
    "tagged name": ("", "<tool_call>{{ f.name }} " + JSON + "</tool_call>", "\n", ""),
    "Qwen XML": ("", function_tags("tool_call", "\n"), "\n", ""),
    "Seed": ("", function_tags("seed:tool_call", ""), "\n", ""),
    "GLM 4.5": ("", key_tags("\n"), "\n", ""),
    "GLM 4.7": ("", key_tags(""), "", ""),
    "MiniMax": invoke_tags("minimax:tool_call"),
    "DeepSeek V3.2": invoke_tags("｜DSML｜function_calls", "｜DSML｜", IS_STRING),
    "DeepSeek V4": invoke_tags("｜DSML｜tool_calls", "｜DSML｜", IS_STRING),
    "Hunyuan 3": tuple(part.replace(">", ":opensource>") for part in HUNYUAN),
    "MiniCPM 5": (
        "",
        '<function name="{{ f.name }}">'
        + each('<param name="{{ k }}">' + CDATA + "</param>")
        + "</function>",
        "\n",
        "",
    ),
    "Python": ("[", PYTHON, ", ", "]"),
    "LFM2": ("<|tool_call_start|>[", PYTHON, ", ", "]<|tool_call_end|>"),
    "Olmo 3": (
        "<function_calls>",
        "{{ f.name }}(" + each("{{ k }}={{ v | tojson }}", ", ") + ")",
        "\n",
        "</function_calls>",
    ),
    "Gemma 4": ("", "<|tool_call>call:{{ f.name }}{{ gemma(f.arguments) }}<tool_call|>", "", ""),
    "Harmony": (
        "",
        "<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json<|message|>" + JSON,
        None,
        "",
    ),
}
GEMMA = """{% macro gemma(v) %}
{% if v is string %}<|"|>{{ v }}<|"|>
{%- elif v is mapping %}{{ '{' }}{% for k in v | sort %}{{ k }}:{{ gemma(v[k]) }}
{{- '' if loop.last else ',' }}{% endfor %}{{ '}' }}
{%- elif v is sequence %}[{% for x in v %}{{ gemma(x) }}{{ '' if loop.last else ',' }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}
{% endmacro %}"""


def template(name, thought="", extra=""):
    start, call, between, end = SYNTAXES.get(name, name)
    calls = "m.tool_calls" + "[:1]" * (between is None)
    parts = [
        GEMMA * ("gemma" in call) + extra + "{{ tools | tojson if tools }}",
        "{% for m in messages %}(({{ m.role }})){% if m.thinking +%}" + thought + "{% endif +%}",
        "{{ m.content }}{{ m.tool_call_id }}{% if m.tool_calls +%}" + start,
        "{%+ for c in " + calls + " %}{% set f = c.function +%}" + call,
        "{%+ if not loop.last +%}" + (between or "") + "{%+ endif %}{% endfor +%}" + end,
        "{%+ endif %}{% endfor %}{{ '((assistant))' if add_generation_prompt }}",
    ]
    return "".join(parts).replace("{% endfor +%}", "{%+ endfor +%}")


@functools.cache
def load(source):
    """The tokenizer and the chat model. Markers are special tokens, as most models have them."""
    alphabet = {character: byte for byte, character in bytes_to_unicode().items()}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(alphabet, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    markers = re.findall(r"</?[\w|▁｜:\"]+>|\[/?[A-Z_]{4,}\]", source)
    markers = ["｜DSML｜"] if "DSML" in source else markers
    markers += ["<|end|>", "<|start|>"] * ("<|message|>" in source)
    backend.add_special_tokens(["<eos>", *dict.fromkeys(markers)])
    tokenizer = Tokenizer(backend, {"eos_token": "<eos>"})
    return tokenizer, chat_model(tokenizer, EngineSettings(chat_template=source))


def new_parser(source, tools=(), **options):
    found = load(source)[1].format
    tools = {tool.name: tool for tool in tools}
    return found.parser(Expected([found.thought, THINK], [found.calls], tools, **options))


def read(parser, pieces, cut=False):
    """The events in order, with neighbours joined. Checks that a call's pieces add up to it."""
    events = [event for piece in pieces for event in parser.feed(piece, False)]
    parts, arguments = [], None
    for event in events + parser.feed("", True, cut):
        assert (arguments is not None) == isinstance(event, CallArguments | Call)
        if isinstance(event, CallStart | CallArguments):
            arguments = (arguments or "") + getattr(event, "text", "")
        elif isinstance(event, Call):
            assert event.arguments == arguments
            parts.append((event.name if event.complete else "cut", arguments))
            arguments = None
        else:
            kind = {Text: "text", Thought: "thought"}[type(event)]
            earlier = parts.pop()[1] if parts and parts[-1][0] == kind else ""
            parts.append((kind, earlier + event.text))
    return parts
