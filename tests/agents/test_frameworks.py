"""Agent frameworks with their defaults, told only where the server is."""

import asyncio

import agents
import pydantic
import pydantic_ai
import pytest

from tests.agents.support import ANSWER, KEY, MODEL, QUESTION, RESULT, THOUGHT, TOOL_LOOP, call

streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Tide(pydantic.BaseModel):
    hour: int


def tide(port: str) -> str:
    """The time of high tide."""
    assert port == "Tromsø"
    return RESULT


@pytest.fixture(scope="module")
def loop():
    """One for all tests, since the Agents SDK keeps its connections."""
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture(autouse=True)
def environment(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, KEY)
    agents.set_tracing_disabled(True)  # it would send traces to OpenAI


def check_history(server):
    before, after = server.prompts
    assert after.startswith(f"{before}<think>{THOUGHT}</think>{call('tide', port='Tromsø')}")


@streamed_or_not
@pytest.mark.parametrize("typed", [False, True], ids=["text", "typed"])
def test_the_agents_sdk(server, loop, stream, typed):
    server.says(TOOL_LOOP | ({RESULT: '{"hour": 6}'} if typed else {}))
    agent = agents.Agent(
        name="Pilot",
        instructions="Be brief.",
        model=MODEL,
        tools=[agents.function_tool(tide)],
        output_type=Tide if typed else None,
    )

    async def run():
        if not stream:
            return await agents.Runner.run(agent, QUESTION)
        result = agents.Runner.run_streamed(agent, QUESTION)
        assert [event async for event in result.stream_events()]
        return result

    assert loop.run(run()).final_output == (Tide(hour=6) if typed else ANSWER)
    check_history(server)


@streamed_or_not
@pytest.mark.parametrize("typed", [False, True], ids=["text", "typed"])
@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_pydantic_ai(server, loop, provider, stream, typed):
    server.says(TOOL_LOOP | ({RESULT: call("final_result", hour=6)} if typed else {}))
    agent = pydantic_ai.Agent(
        f"{provider}:{MODEL}",
        instructions="Be brief.",
        tools=[tide],
        output_type=Tide if typed else str,
    )

    async def run():
        async with agent:
            if not stream:
                return (await agent.run(QUESTION)).output
            async with agent.run_stream(QUESTION) as result:
                return await result.get_output()

    assert loop.run(run()) == (Tide(hour=6) if typed else ANSWER)
    check_history(server)
