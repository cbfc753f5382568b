"""Tool loops as users write them. `test_frameworks.py` runs this in the frameworks' environment.

Usage: framework_loops.py FRAMEWORK QUESTION, with a key for each loop as JSON on standard input.
The base URLs come from the SDKs' own variables.
"""

import asyncio
import json
import os
import sys
from typing import Literal

MODEL = "tiny"
INSTRUCTIONS = "Use the tools."
asked_cities = []


def weather(city: Literal["Oslo", "Lima"]) -> str:
    """Tell the weather in a city."""
    asked_cities.append(city)
    return "dry"


async def agents_loop(question, api, streamed):
    from agents import (
        Agent,
        ModelSettings,
        Runner,
        function_tool,
        set_default_openai_api,
        set_tracing_disabled,
    )

    set_tracing_disabled(True)
    set_default_openai_api(api)
    agent = Agent(
        "forecaster",
        instructions=INSTRUCTIONS,
        model=MODEL,
        tools=[function_tool(weather)],
        model_settings=ModelSettings(include_usage=True),
    )
    if streamed:
        result = Runner.run_streamed(agent, question)
        async for _ in result.stream_events():
            pass
    else:
        result = await Runner.run(agent, question)
    usages = [response.usage for response in result.raw_responses]
    return result.final_output, [
        (usage.input_tokens, usage.input_tokens_details.cached_tokens) for usage in usages
    ]


async def langchain_loop(question, api, streamed):
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    options = {"model": MODEL, "streaming": streamed, "stream_usage": True}
    if api == "messages":
        model = ChatAnthropic(**options)
    else:
        model = ChatOpenAI(use_responses_api=api == "responses", **options)
    agent = create_agent(model, [weather], system_prompt=INSTRUCTIONS)
    messages = (await agent.ainvoke({"messages": [("user", question)]}))["messages"]
    usages = [message.usage_metadata for message in messages if message.type == "ai"]
    return messages[-1].text, [
        (usage["input_tokens"], usage["input_token_details"]["cache_read"]) for usage in usages
    ]


async def pydantic_ai_loop(question, api, streamed):
    from pydantic_ai import Agent

    async def read(_context, events):
        async for _ in events:
            pass

    provider = {"responses": "openai-responses", "messages": "anthropic"}.get(api, "openai-chat")
    agent = Agent(f"{provider}:{MODEL}", instructions=INSTRUCTIONS, tools=[weather])
    result = await agent.run(question, event_stream_handler=read if streamed else None)
    usages = [message.usage for message in result.all_messages() if message.kind == "response"]
    return result.output, [(usage.input_tokens, usage.cache_read_tokens) for usage in usages]


async def main(framework, question):
    loop = {"agents": agents_loop, "langchain": langchain_loop, "pydantic-ai": pydantic_ai_loop}
    for api, streamed, key in json.load(sys.stdin):
        os.environ["OPENAI_API_KEY"] = os.environ["ANTHROPIC_API_KEY"] = key
        asked_cities.clear()
        answer, usages = await loop[framework](question, api, streamed)
        print(json.dumps({"answer": answer, "cities": asked_cities, "usages": usages}), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
