"""An owner against four borrowers, on a real vLLM with four slots."""

import asyncio
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import openai

from benchmarks.cases import Row
from llmflow.clock import Clock
from tests.support import real_vllm
from tests.support.engines import RunningEngine
from tests.support.gateway import RunningGateway, model, settings

TRIALS = 3
BORROWED_TOKENS = 100
HELLO = [{"role": "user", "content": "Say hello."}]
TOPICS = ("a river", "a mountain", "the sea", "a forest")


@dataclass
class Caller:
    sdk: openai.AsyncOpenAI
    priority: int | None = None  # sent when there is no gateway to choose it

    def ask(self, messages: object, tokens: int, *, stream: bool):
        extras = {"ignore_eos": True} | ({} if self.priority is None else {"priority": self.priority})
        return self.sdk.chat.completions.create(
            model="smol",
            messages=messages,
            max_tokens=tokens,
            temperature=0,
            stream=stream,
            extra_body=extras,
        )

    async def first_token(self) -> float:
        began = time.perf_counter()
        stream = await self.ask(HELLO, 2, stream=True)
        await anext(stream)
        seconds = time.perf_counter() - began
        async for _ in stream:
            pass
        return seconds

    async def story(self, topic: str, *, stream: bool) -> str:
        answer = await self.ask(
            [{"role": "user", "content": f"Describe {topic}."}], BORROWED_TOKENS, stream=stream
        )
        if stream:
            return "".join([chunk.choices[0].delta.content or "" async for chunk in answer])
        return answer.choices[0].message.content


async def trial(engine: RunningEngine, borrower: Caller, owner: Caller | None, *, stream: bool):
    """The owner's time to its first token, and the borrowers' answers."""
    before = (await engine.until_idle())["generation_tokens_total"]
    stories = asyncio.gather(*(borrower.story(topic, stream=stream) for topic in TOPICS))
    await engine.until(lambda now: now["generation_tokens_total"] >= before + 10 * len(TOPICS))
    return await owner.first_token() if owner else 0.0, await stories


def direct(engine: RunningEngine, priority: int) -> Caller:
    return Caller(
        openai.AsyncOpenAI(base_url=engine.url + "/v1", api_key=engine.key, max_retries=0), priority
    )


async def through_gateway(engine: RunningEngine, *, stream: bool) -> tuple[float, float, bool]:
    """The worst first token, the idle one, and whether every borrower had its usual text and one charge."""
    _, undisturbed = await trial(engine, direct(engine, 10), None, stream=stream)
    served = model(engine.url, name="smol", key=engine.key, upstream_model="smol")
    gateway = await RunningGateway.start(settings(served, capacity=engine.slots), Clock())
    try:
        borrower, owner = [Caller(gateway.sdk(await gateway.new_key(team))) for team in "ab"]
        idle = statistics.median([await owner.first_token() for _ in range(5)])
        trials = [await trial(engine, borrower, owner, stream=stream) for _ in range(TRIALS)]
        charges = [record.tokens.completion for record in gateway.records if record.org == "A"]
    finally:
        await gateway.stop()
    intact = all(texts == undisturbed for _, texts in trials) and charges == [BORROWED_TOKENS] * 4 * TRIALS
    return max(seconds for seconds, _ in trials), idle, intact


async def priorities_only(engine: RunningEngine, *, stream: bool) -> float:
    return (await trial(engine, direct(engine, 10), direct(engine, 0), stream=stream))[0]


def rows() -> Iterator[Row]:
    def engine(process: real_vllm.VllmProcess) -> RunningEngine:
        return RunningEngine(process.url, real_vllm.KEY, "smol", real_vllm.SLOTS)

    def intactness(intact: bool) -> Row:
        return Row(
            "The same",
            "borrowers' text unchanged, one charge each",
            "",
            "yes" if intact else "no",
            "yes",
            intact,
        )

    # The SDK closes a dropped client later, on the loop that the client has used.
    with tempfile.TemporaryDirectory() as folder, asyncio.Runner() as runner:
        with real_vllm.chat_server(Path(folder, "stock.log")) as stock:
            ours, _, intact = runner.run(through_gateway(engine(stock), stream=False))
            whole, streamed = (runner.run(priorities_only(engine(stock), stream=s)) for s in (False, True))
        case, figure = "Real vLLM, full of borrowers that are not streamed", "owner's first token"
        yield Row(case, figure, f"{whole:.2f} s", f"{ours:.2f} s", "1.00 s", ours <= 1)
        yield intactness(intact)

        with real_vllm.chat_server(Path(folder, "plugin.log"), plugin=True) as yielding:
            ours, idle, intact = runner.run(through_gateway(engine(yielding), stream=True))
        case = "Real vLLM, streamed borrowers, with the plug-in"
        yield Row(
            case, figure, f"{streamed:.2f} s", f"{ours:.2f} s", f"5 x {idle:.2f} s idle", ours <= 5 * idle
        )
        yield intactness(intact)
