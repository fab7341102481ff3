"""An owner that comes back to an engine full of borrowers."""

import asyncio

from llmflow.clock import Clock
from tests.support.clock import until
from tests.support.gateway import model, settings


async def test_an_owner_is_served_before_any_borrower_ends_and_each_pays_once(start_gateway, chat_engine):
    engine = chat_engine
    await engine.until_idle()
    served = model(engine.url, key=engine.key or "unused", upstream_model=engine.model)
    gateway = await start_gateway(settings(served, capacity=engine.slots), Clock())
    a, b = await gateway.new_key("a"), await gateway.new_key("b")
    tokens = 700 if engine.model == "simulated" else 80  # several times `reclaim_after` on either
    long = {"max_tokens": tokens, "ignore_eos": True}
    borrowers = [gateway.begin_chat(a, **long) for _ in range(engine.slots + 1)]
    await engine.until_load(running=engine.slots, waiting=1)

    owner = await gateway.chat(b, max_tokens=1, stream=True)

    assert (owner.status_code, [record.org for record in gateway.records]) == (200, ["B"])
    answers = [answer.json() for answer in await asyncio.gather(*borrowers)]
    assert {answer["usage"]["completion_tokens"] for answer in answers} == {tokens}
    await until(lambda: len(gateway.records) == len(borrowers) + 1)
    charged = await gateway.metric("tokens_total", team="a", kind="completion")
    assert charged == tokens * len(borrowers)
    assert await gateway.metric("reclaims_total", org="A") == 1
    await gateway.assert_idle()
