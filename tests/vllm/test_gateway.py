"""The gateway in front of an engine, called with the OpenAI SDK."""

import asyncio
from contextlib import AsyncExitStack

import openai
import pytest

from llmflow.clock import Clock
from tests.support.command import exported, serving, write_site
from tests.support.gateway import model, settings

HELLO = [{"role": "user", "content": "Say hello."}]
SHORT = {"max_tokens": 6, "temperature": 0}


def served_by(engine, name):
    return model(engine.url, name=name, key=engine.key or "unused", upstream_model=engine.model)


def direct(engine):
    return openai.AsyncOpenAI(base_url=engine.url + "/v1", api_key=engine.key or "unused", max_retries=0)


@pytest.fixture
async def gateway(start_gateway, chat_engine):
    """A owns three quarters of the engine's slots, and B the rest."""
    await chat_engine.until_idle()
    return await start_gateway(settings(served_by(chat_engine, "m"), capacity=chat_engine.slots), Clock())


@pytest.fixture
async def a(gateway):
    async with gateway.sdk(await gateway.new_key("a")) as sdk:
        yield sdk


@pytest.fixture
async def b(gateway):
    async with gateway.sdk(await gateway.new_key("b")) as sdk:
        yield sdk


async def assert_totals_are_the_engines(gateway, engine, before):
    names = {
        "prompt": "prompt_tokens_total",
        "completion": "generation_tokens_total",
        "cached": "prompt_tokens_cached_total",
    }
    after = await engine.until_idle()
    ours = {kind: await gateway.metric("tokens_total", kind=kind) for kind in names}
    assert ours == {kind: after[name] - before[name] for kind, name in names.items()}
    assert ours["prompt"] > 0
    assert await gateway.metric("usage_estimated_total") == 0
    await gateway.assert_idle()


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's opinion of completions
async def test_chat_and_completions_work_and_our_totals_are_the_engines(gateway, a, chat_engine):
    async with direct(chat_engine) as sdk:
        chat = await sdk.chat.completions.create(model=chat_engine.model, messages=HELLO, **SHORT)
        completion = await sdk.completions.create(model=chat_engine.model, prompt="Once upon a time", **SHORT)
    before = await chat_engine.until_idle()

    whole = await a.chat.completions.create(model="m", messages=HELLO, **SHORT)
    stream = await a.chat.completions.create(model="m", messages=HELLO, stream=True, **SHORT)
    streamed = "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
    assert whole.choices[0].message.content == streamed == chat.choices[0].message.content

    whole = await a.completions.create(model="m", prompt="Once upon a time", **SHORT)
    stream = await a.completions.create(
        model="m", prompt="Once upon a time", stream=True, stream_options={"include_usage": True}, **SHORT
    )
    *chunks, last = [chunk async for chunk in stream]
    assert whole.choices[0].text == "".join(c.choices[0].text for c in chunks) == completion.choices[0].text
    assert (last.choices, last.usage.total_tokens) == ([], completion.usage.total_tokens)

    assert [listed.id async for listed in a.models.list()] == ["m"]
    await assert_totals_are_the_engines(gateway, chat_engine, before)


async def test_embeddings_work_and_our_totals_are_the_engines(start_gateway, embedding_engine):
    texts = ["a shared cluster", "two institutions"]
    async with direct(embedding_engine) as sdk:
        expected = await sdk.embeddings.create(model=embedding_engine.model, input=texts)
    gateway = await start_gateway(settings(served_by(embedding_engine, "e")), Clock())
    before = await embedding_engine.until_idle()

    async with gateway.sdk(await gateway.new_key()) as sdk:
        answer = await sdk.embeddings.create(model="e", input=texts)

    for ours, theirs in zip(answer.data, expected.data, strict=True):
        assert ours.embedding == pytest.approx(theirs.embedding, abs=1e-2)
    counted = (await embedding_engine.until_idle())["prompt_tokens_total"] - before["prompt_tokens_total"]
    assert await gateway.metric("tokens_total", kind="prompt") == counted == answer.usage.prompt_tokens


async def test_the_engines_own_refusal_reaches_the_sdk_and_costs_nothing(gateway, a):
    with pytest.raises(openai.BadRequestError, match="max_tokens"):
        await a.chat.completions.create(model="m", messages=HELLO, max_tokens=10**7, stream=True)

    assert [(record.status, record.cost) for record in gateway.records] == [(400, 0)]


async def first_to_start(engine, borrower, owner, name, **borrowers_extras):
    """Fill the engine for `borrower`, queue another of its requests and then `owner`'s, and free a slot."""

    async with AsyncExitStack() as stack:

        async def start(sdk, **extras):
            stream = await sdk.chat.completions.create(
                model=name,
                messages=HELLO,
                stream=True,
                max_tokens=1900,
                extra_body={"ignore_eos": True},
                **extras,
            )
            await stack.enter_async_context(stream)
            await anext(stream)
            return stream

        running = [await start(borrower) for _ in range(engine.slots)]
        queued = {}
        for who, request in (("borrower", start(borrower, **borrowers_extras)), ("owner", start(owner))):
            task = asyncio.create_task(request)
            stack.callback(task.cancel)
            queued[task] = who
            await engine.until_load(running=engine.slots, waiting=len(queued))

        await running[-1].close()
        [first], _ = await asyncio.wait(queued, return_when=asyncio.FIRST_COMPLETED)
        await engine.until_load(running=engine.slots, waiting=1)
        return queued[first], first.result().response.headers.get("x-llmflow-priority")


async def test_a_within_share_request_overtakes_a_queued_borrower(gateway, a, b, chat_engine):
    self_promotion = {"extra_headers": {"X-Vllm-Priority": "-100"}}

    assert await first_to_start(chat_engine, a, b, "m", **self_promotion) == ("owner", "0")

    await chat_engine.until_idle()  # so closing a client's stream did stop the engine
    await gateway.assert_idle()


async def test_sent_directly_the_same_pair_starts_in_arrival_order(chat_engine):
    await chat_engine.until_idle()
    async with direct(chat_engine) as sdk:
        assert await first_to_start(chat_engine, sdk, sdk, chat_engine.model) == ("borrower", None)


async def test_one_institution_gets_no_cache_hit_from_the_others_prompt(gateway, a, b, salt):
    async def cached(sdk):
        messages = [{"role": "user", "content": f"{salt} " + "A confidential research proposal. " * 20}]
        answer = await sdk.chat.completions.create(
            model="m", messages=messages, max_tokens=1, extra_body={"cache_salt": salt}
        )
        return answer.usage.prompt_tokens_details.cached_tokens

    assert await cached(a) == 0
    assert await cached(b) == 0
    async with gateway.sdk(await gateway.new_key("a2")) as colleague:
        assert await cached(colleague) >= 64


async def test_export_shows_a_streams_exact_tokens_after_a_restart(chat_engine, tmp_path):
    write_site(tmp_path, chat_engine.url, chat_engine.key or "unused", chat_engine.model)
    before = await chat_engine.until_idle()
    key = None

    for _ in range(2):
        with serving(tmp_path) as server:
            key = key or server.new_key()
            async with openai.AsyncOpenAI(base_url=server.url + "/v1", api_key=key) as sdk:
                stream = await sdk.chat.completions.create(model="m", messages=HELLO, stream=True, **SHORT)
                assert "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
                assert stream.response.headers["x-llmflow-priority"] == "0"
            assert server.stop()[0] == 0

    after, row = await chat_engine.until_idle(), exported(tmp_path)
    assert (row["requests"], row["estimated_requests"]) == (2, 0)
    assert row["prompt_tokens"] == after["prompt_tokens_total"] - before["prompt_tokens_total"]
    assert row["completion_tokens"] == after["generation_tokens_total"] - before["generation_tokens_total"]
