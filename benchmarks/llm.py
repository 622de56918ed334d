"""python -m benchmarks.llm [WORD]: a batch of prompts through the real SDKs.

The providers count as their guides say. With a word, only the cases that have it are run.
Everything runs five times faster than life: a minute is 12 s, and so on for margins and answers.
"""

import asyncio
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import anthropic
import httpx2
import openai

from benchmarks.harness import table
from sluicegate import Throttle
from sluicegate.clients import llm
from sluicegate.clients.httpx2 import AsyncThrottledTransport
from tests.support.llm import Anthropic, ByUsage, OpenAI, prompt

MINUTE = 12
LIMIT = 40_000
SPEED = 100 * 60 / MINUTE  # 100 tokens a second
QUOTAS = 5.5  # in the batch

# The provider, the measure that it limits, max_tokens, and whether answers are streamed.
CASES = {
    "OpenAI": (OpenAI, "tokens", 1000, False),
    "OpenAI, streamed": (OpenAI, "tokens", 1000, True),
    "OpenAI, no `max_tokens`": (OpenAI, "tokens", None, False),
    "Anthropic, input": (Anthropic, "input", 1000, False),
    "Anthropic, output": (Anthropic, "output", 1000, False),
    "Anthropic, output, streamed": (Anthropic, "output", 1000, True),
    "Anthropic, output, `max_tokens` 8,000": (Anthropic, "output", 8000, True),
    "By usage": (ByUsage, "tokens", 1000, False),
    "By usage, streamed": (ByUsage, "tokens", 1000, True),
}
WAYS = ("The LLM client", "`settle` by hand", "The plain transport")


def prompts(kind, measure, cap):
    sizes, total = random.Random(1), 0
    while total < LIMIT * QUOTAS:
        input, output = sizes.randint(100, 500), sizes.randint(100, 500)
        counted = {"input": input * 4 / 3.5, "output": output, "tokens": input + output}[measure]
        total += max(cap or 0, input) if kind is OpenAI else counted
        yield prompt(input, output)


def guess(characters, cap):
    input, output = characters // 3, cap or 1000
    return {"tokens": input + output, "input": input, "output": output}


async def ask(sdk, text, cap, stream):
    """Gives the input and output that the answer reports."""
    asked = {"model": "m", "messages": [{"role": "user", "content": text}], "max_tokens": cap}
    if isinstance(sdk, anthropic.AsyncAnthropic):
        if stream:
            async with sdk.messages.stream(**asked) as events:
                usage = (await events.get_final_message()).usage
        else:
            usage = (await sdk.messages.create(**asked)).usage
        return usage.input_tokens, usage.output_tokens
    if stream:
        asked |= {"stream": True, "stream_options": {"include_usage": True}}
        usage = [chunk async for chunk in await sdk.chat.completions.create(**asked)][-1].usage
    else:
        usage = (await sdk.chat.completions.create(**asked)).usage
    return usage.prompt_tokens, usage.completion_tokens


async def batch(way, provider, kind, measure, cap, stream):
    throttle = Throttle(f"{LIMIT} {measure}/{MINUTE}s", margin=MINUTE / 60, concurrency=32)
    if way == "The LLM client":
        http = llm.async_http_client(throttle, counting="usage" if kind is ByUsage else None)
    elif way == "The plain transport":
        transport = AsyncThrottledTransport(throttle, cost=lambda r: guess(len(r.content), cap))
        http = httpx2.AsyncClient(transport=transport)
    else:
        http = httpx2.AsyncClient()
    make = anthropic.AsyncAnthropic if kind is Anthropic else openai.AsyncOpenAI
    sdk = make(base_url=provider.url, api_key="test", http_client=http, max_retries=0, timeout=120)

    async def by_hand(sdk, text, cap, stream):
        while True:
            async with throttle.permit(cost=guess(len(text), cap)) as permit:
                try:
                    input, output = await ask(sdk, text, cap, stream)
                except (openai.RateLimitError, anthropic.RateLimitError) as error:
                    await throttle.aobserve(429, error.response.headers)
                    continue
                return await permit.asettle(tokens=input + output, input=input, output=output)

    call = by_hand if way == "`settle` by hand" else ask
    async with sdk:
        await asyncio.gather(
            *(call(sdk, text, cap, stream) for text in prompts(kind, measure, cap))
        )


def run(way, kind, measure, cap, stream):
    with kind(time.time, MINUTE, SPEED, **{measure: LIMIT}) as provider:
        began = time.monotonic()
        asyncio.run(batch(way, provider, kind, measure, cap, stream))
        taken, share = time.monotonic() - began, provider.buckets[measure].share()
        return f"{taken:.0f} s, {share:.0%}, {provider.refused}"


if __name__ == "__main__":
    # Each mostly waits, so several run at once. Each has its own provider.
    with ProcessPoolExecutor(6, get_context("spawn"), max_tasks_per_child=1) as pool:
        rows, word = [], " ".join(sys.argv[1:])
        for name, case in CASES.items():
            if word not in name:
                continue
            # With so large a guess and no refund, the plain transport would take half an hour.
            ways = WAYS[:2] if case[2] == 8000 else WAYS
            rows.append((name, [pool.submit(run, way, *case) for way in ways]))
            time.sleep(MINUTE / 4)
        cells = [(name, *(each.result() for each in runs), "")[:4] for name, runs in rows]
    table("Time, quota used, and 429s", ("", *WAYS), cells)
