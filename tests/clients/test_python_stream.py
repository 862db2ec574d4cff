import pytest

from tailrace import LLM
from tailrace.errors import RequestError


def test_a_streamed_forced_call_is_checked(tiny_folder):
    port = {"const": "Oslo", "not": {"const": "Oslo"}}
    schema = {"properties": {"port": port}, "required": ["port"], "additionalProperties": False}
    tools = [{"function": {"name": "tide", "parameters": schema}}]
    with LLM(tiny_folder, device="cpu", chat_template="{{ 'tools' if tools }}") as llm:
        pieces = llm.stream(
            [{"role": "user", "content": "Hi"}], tools=tools, tool_choice="required"
        )
        with pytest.raises(RequestError, match='breaks "not"'):
            list(pieces)
