"""What only the simulated engine promises. tests/vllm has what it shares with the real one."""

import asyncio
import json
import resource

import pytest

from llmflow.simulation.server import EngineSettings, SimulatedVllm
from tests.support.clock import until
from tests.support.engines import RunningEngine
from tests.support.streams import open_streams

SETTINGS = EngineSettings(slots=1000, step_seconds=1, max_model_len=2048, answer_tokens=4)


@pytest.fixture
async def engine(clock):
    engine = SimulatedVllm(SETTINGS, clock)
    await engine.start()
    yield engine
    await engine.close()


@pytest.fixture
async def client(engine):
    async with RunningEngine(engine.url, None, SETTINGS.model, SETTINGS.slots).client() as client:
        yield client


async def answer(engine, clock, request):
    response = asyncio.ensure_future(request)
    await until(lambda: engine.scheduler.busy or response.done())
    clock.advance(4)
    return await response


async def connect(engine):
    return await asyncio.open_connection("127.0.0.1", int(engine.url.rpartition(":")[2]))


async def test_an_answer_says_that_it_is_simulated(engine, client, clock):
    response = await answer(engine, clock, client.post("/v1/completions", json={"prompt": "Who are you?"}))
    assert response.json()["choices"][0]["text"] == "This answer is simulated:"


async def test_tokens_come_only_as_the_clock_moves(engine, client, clock):
    async with open_streams(client, SETTINGS.model) as streams:
        stream = await streams.open()
        [sequence] = engine.scheduler.running
        assert sequence.generated == 0

        clock.advance(3)
        await until(lambda: len(stream.chunks) == 4)
        assert [chunk["choices"][0]["delta"]["content"] for chunk in stream.chunks] == [
            "",
            "This",
            " answer",
            " is",
        ]


async def test_an_idle_engine_takes_no_steps(engine, client, clock, monkeypatch):
    await answer(engine, clock, client.post("/v1/completions", json={"prompt": "Hi"}))
    monkeypatch.setattr(engine.scheduler, "end_step", lambda: pytest.fail("it stepped"))
    clock.advance(3600)


async def test_a_limit_that_does_not_fit_beside_the_prompt_is_lowered(engine, client, clock):
    body = {"prompt": [1] * 2046, "max_tokens": 100}
    response = await answer(engine, clock, client.post("/v1/completions", json=body))
    assert response.json()["usage"]["completion_tokens"] == 2
    assert response.json()["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("completions", rb'{"prompt":"a","request_id":"\ud83d","cache_salt":"\ud83d"}', 200),
        ("completions", rb'{"prompt":"a","model":"\ud83d"}', 404),
        ("completions", rb'{"prompt":"a","\ud83d":1}', 400),
        ("completions", rb'{"prompt":"a","n":"\ud83d"}', 400),
        ("embeddings", rb'{"input":"\ud83d"}', 400),
        ("chat/completions", b'{"messages":[{"role":"user","content":[{"type":"image_url"}]}]}', 200),
        ("completions", b'{"prompt":[1,"a"]}', 400),
        ("completions", b'{"prompt":[]}', 400),
        ("completions", b'{"prompt":"\xff"}', 400),
        ("completions", b"[]", 400),
        pytest.param("completions", b"[" * 100_000, 400, id="deep nesting"),
    ],
)
async def test_an_odd_body_is_never_a_500(engine, client, clock, path, body, status):
    request = client.post(f"/v1/{path}", content=body, headers={"Content-Type": "application/json"})
    assert (await answer(engine, clock, request)).status_code == status


async def test_an_idle_connection_is_closed_after_five_seconds(engine, clock):
    reader, writer = await connect(engine)
    for idle in (4.9, 5):
        writer.write(b"GET /health HTTP/1.1\r\nHost: engine\r\n\r\n")
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")
        clock.advance(idle)

    assert await reader.read() == b""
    writer.close()


async def test_closing_cuts_a_stream_under_way(engine):
    reader, writer = await open_stream(engine)
    await engine.close()

    assert await reader.read() == b""
    assert not engine.scheduler.busy
    writer.close()


async def open_stream(engine):
    reader, writer = await connect(engine)
    body = json.dumps({"prompt": "Hi", "stream": True}).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: engine\r\nContent-Type: application/json\r\n"
    writer.write(head + b"Content-Length: %d\r\n\r\n" % len(body) + body)
    await reader.readuntil(b"\r\n\r\n")
    return reader, writer


async def test_a_thousand_streams_run_at_once(engine, clock):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    connections = [await open_stream(engine) for _ in range(1000)]

    clock.advance(2)
    assert engine.scheduler.gauges.running == 1000
    clock.advance(3)

    for reader, writer in connections:
        assert (await reader.readuntil(b"\r\n0\r\n\r\n")).count(b"data: ") == 5
        writer.close()
    assert engine.scheduler.gauges == (0, 0, 0)
