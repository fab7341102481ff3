"""Guards the request path's speed by counting its calls, which no load on the machine can change.

Each limit is a twentieth above the count. Before raising one, time the change with `scripts/benchmark`.
"""

import asyncio
import json
import os
import sys
from collections import Counter
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest

import llmflow
from llmflow.apis.registry import APIS
from llmflow.config.settings import StoreSettings
from llmflow.errors import ApiError
from tests.support.clock import until
from tests.support.gateway import model, settings
from tests.support.upstream import USAGE, event, hold

REPEATS = 50  # under a batch of records, so the store's writer stays out of it
SOURCE = str(Path(llmflow.__file__).parent)


@contextmanager
def calls():
    """Counts the calls of our own functions, and of built-in ones from ours, on the event loop.

    A second counter has the writes that our code asks for, to sockets and to files.
    """
    counts, writes = Counter(), Counter()

    def ours(frame):
        return frame is not None and frame.f_code.co_filename.startswith(SOURCE)

    def count(frame, kind, builtin):
        if kind in ("call", "c_call") and ours(frame):
            counts[builtin.__qualname__ if builtin else frame.f_code.co_qualname] += 1
            if builtin in (os.write, os.writev):
                writes["file"] += 1
        elif kind == "call" and frame.f_code.co_name in ("write", "writelines") and ours(frame.f_back):
            writes[frame.f_locals["self"].get_extra_info("socket").fileno()] += 1

    sys.setprofile(count)
    try:
        yield counts, writes
    finally:
        sys.setprofile(None)


@pytest.fixture
async def gateway(start_gateway, upstream, tmp_path):
    store = StoreSettings(kind="sqlite", path=str(tmp_path / "gateway.db"))
    return await start_gateway(settings(model(upstream.url), store=store))


@pytest.fixture
async def key(gateway):
    for kind, name in ("org", "A"), ("team", "a"):
        budget = {"kind": kind, "name": name, "period": "month", "max_cost": 1000}
        assert (await gateway.admin("PUT", "/budgets", budget)).status_code == 200
    return await gateway.new_key(rpm=10**6, tpm=10**9, max_inflight=100)


@pytest.mark.standard_loop  # a profiler cannot see the writes to uvloop's compiled transports
@pytest.mark.parametrize("turns", [1, 100])
async def test_calls_per_request(gateway, key, turns):
    messages = [{"role": "user", "content": 'say "hi"\n' * 20}] * turns
    body = json.dumps({"model": "m", "messages": messages, "max_tokens": 16}).encode()
    request = b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer %b\r\n" % key.encode()
    request += b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)

    async def ask():
        writer.write(request)
        assert (await reader.readuntil(b"}}}")).startswith(b"HTTP/1.1 200")

    with closing(writer):
        await ask()
        with calls() as (counts, writes):
            for _ in range(REPEATS):
                await ask()

    assert 100 < counts.total() / REPEATS <= 286, counts.most_common(20)
    # Each is a system call: to the engine and the client, and to the journal.
    assert writes.pop("file") == REPEATS
    assert list(writes.values()) == [REPEATS, REPEATS]


async def test_calls_per_event(gateway, key, upstream):
    token = event({"choices": [{"index": 0, "delta": {"content": "hi"}}], "usage": USAGE})
    token = token.replace(b',"prompt_tokens_details":{"cached_tokens":40}', b"")
    upstream.answer = hold
    reader, writer = await gateway.raw_chat(key, stream=True)
    with closing(writer):
        [stream] = await until(lambda: upstream.requests)
        stream.start(token)
        await reader.readuntil(b"}]}\n\n")
        with calls() as (counts, _):
            for _ in range(REPEATS):
                stream.send(token)
                await reader.readuntil(b"}]}\n\n")

    assert 5 < counts.total() / REPEATS <= 8, counts.most_common(20)


@pytest.mark.parametrize("api", APIS, ids=lambda api: api.path)
def test_a_plain_body_takes_no_call_for_each_of_its_items(api):
    """The loop parses those itself, up to a size that holds 87,000 items."""
    items = [{}] * 1000
    for name in {*api.layout.messages, *api.field_types, "prompt", "instruction"} - {"model"}:
        for value in items, [items], {"content": items}:
            body = json.dumps({"model": "m", name: value}).encode()
            with calls() as (counts, _), suppress(ApiError):
                if api.is_plain(body):
                    api.parse(body, None, 2048, known_plain=True)
            assert counts.total() < 100, (name, counts.most_common(3))
