"""An agent of OpenAI's Agents SDK, with that library's defaults, on a server on loopback."""

import asyncio

from tests.support.clients import openai
from tests.support.lazy import LazyModule

agents = LazyModule("agents")


def run_agent(port, question, function, *, streams=False, **agent_options):
    """The result of an agent that has this function as its one tool."""
    # The library would otherwise upload a trace of each run to OpenAI.
    agents.set_tracing_disabled(True)
    agents.set_trace_processors([])
    agent = agents.Agent(name="Assistant", tools=[agents.function_tool(function)], **agent_options)

    async def run():
        async with openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none") as client:
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
            if not streams:
                return await agents.Runner.run(agent, question, run_config=config)
            result = agents.Runner.run_streamed(agent, question, run_config=config)
            async for _ in result.stream_events():
                pass
            return result

    return asyncio.run(run())
