"""Streams that hold an engine's slots for as long as a test wants."""

import asyncio
import json
from contextlib import asynccontextmanager

# Longer than any test, and within a context of 2048 tokens.
ENDLESS = {"max_tokens": 1900, "ignore_eos": True}


class Stream:
    """An open chat stream, read in the background. `started` is set by its first event."""

    def __init__(self, response):
        self.response = response
        self.chunks = []
        self.started = asyncio.Event()
        self._reading = asyncio.create_task(self._read())

    async def close(self):
        self._reading.cancel()
        await asyncio.wait([self._reading])
        await self.response.aclose()

    async def _read(self):
        async for line in self.response.aiter_lines():
            if line.startswith("data: {"):
                self.chunks.append(json.loads(line.removeprefix("data: ")))
                self.started.set()


class Streams:
    def __init__(self, client, model):
        self._client = client
        self._model = model
        self.opened = []

    async def open(self, headers=None, **fields):
        """Returns once the answer's head has come, which says nothing of whether the request runs."""
        body = {"model": self._model, "messages": [{"role": "user", "content": "Count."}], "stream": True}
        request = self._client.build_request(
            "POST", "/v1/chat/completions", json=body | ENDLESS | fields, headers=headers
        )
        self.opened.append(Stream(await self._client.send(request, stream=True)))
        assert self.opened[-1].response.status_code == 200
        return self.opened[-1]

    async def run(self, count, **fields):
        """Open `count` streams, and return once each has had a token."""
        streams = [await self.open(**fields) for _ in range(count)]
        for stream in streams:
            await stream.started.wait()
        return streams


@asynccontextmanager
async def open_streams(client, model):
    """Closes every stream at the end. `client` is an httpx client with a base URL and a key."""
    streams = Streams(client, model)
    try:
        yield streams
    finally:
        for stream in streams.opened:
            await stream.close()


async def first_to_start(*streams):
    waits = {asyncio.create_task(stream.started.wait()): stream for stream in streams}
    done, pending = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    for wait in pending:
        wait.cancel()
    [first] = done
    return waits[first]
