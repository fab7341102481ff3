"""Mixed requests over raw sockets. No two have the same prompt, `user` or unknown model."""

import asyncio
import random
import socket
from collections import Counter
from typing import NamedTuple

CONNECTIONS = 32
PATIENCE_SECONDS = 60


class Kind(NamedTuple):
    per_mille: float
    order: bytes  # for the upstream
    status: bytes | None  # None if its client does not wait for one
    until: bytes = b"}"  # how the last bytes that it waits for end
    stream: bool = False
    leaves: bool = False
    path: bytes = b"chat/completions"


END = b"0\r\n\r\n"
KINDS = {
    "whole": Kind(479.8, b"whole", b"200"),
    "stream": Kind(250, b"stream", b"200", END, stream=True),
    "embeddings": Kind(70, b"embed", b"200", path=b"embeddings"),
    "unknown model": Kind(70, b"whole", b"404"),
    "bad JSON": Kind(20, b"whole", b"400"),
    "unknown key": Kind(10, b"whole", b"4", leaves=True),  # 401, and then 429
    "refused upstream": Kind(20, b"refuse", b"400"),
    "failed upstream": Kind(10, b"fail", b"500"),
    "broken stream": Kind(10, b"break", b"200", END, stream=True),
    "aborted stream": Kind(45, b"linger", b"200", b"\n\n\r\n", stream=True, leaves=True),
    "aborted whole": Kind(15, b"silence", None, leaves=True),
    "stops reading": Kind(0.2, b"flood", None, stream=True, leaves=True),
}
BODY = b'{"model":"%b","user":"user-%d","stream":%b,"max_tokens":16,%b}'
HEAD = b"POST /v1/%b HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer %b\r\nContent-Length: %d\r\n\r\n"


def request(name, number, key):
    kind = KINDS[name]
    text = b'"please_%b %d %b"' % (kind.order, number, b"word " * 60)
    prompt = b'"input":%b' if name == "embeddings" else b'"messages":[{"role":"user","content":%b}]'
    model = b"model-%d" % number if name == "unknown model" else b"m"
    body = BODY % (model, number, b"true" if kind.stream else b"false", prompt % text)
    if name == "bad JSON":
        body = body[:-5]
    elif name == "unknown key":
        key = key[:-8] + b"%08d" % number
    return HEAD % (kind.path, key, len(body)) + body


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self._answer = transport, None

    def ask(self, data, until):
        self._data, self._until, self._answer = b"", until, asyncio.Future()
        self.transport.write(data)
        return self._answer

    def data_received(self, data):
        if self._answer and not self._answer.done():
            self._data += data
            if self._data.endswith((self._until, b"}\n")):
                self._answer.set_result(self._data)

    def connection_lost(self, _):
        if self._answer and not self._answer.done():
            self._answer.set_result(b"")


class Load:
    def __init__(self, port, keys):
        self.sent, self.unexpected = Counter(), Counter()
        self.stalled = []  # sockets that nobody reads, for the gateway to drop
        self._port, self._keys, self._chance = port, keys, random.Random(0)

    async def send(self, count):
        names = self._chance.choices(list(KINDS), [kind.per_mille for kind in KINDS.values()], k=count)
        work = enumerate(names, self.sent.total())
        self.sent.update(names)
        async with asyncio.timeout(PATIENCE_SECONDS + count / 100):
            await asyncio.gather(*(self._client(work) for _ in range(CONNECTIONS)))

    async def _client(self, work):
        loop, connection = asyncio.get_running_loop(), None
        for number, name in work:
            kind, data = KINDS[name], request(name, number, self._keys[number % len(self._keys)])
            if name == "stops reading":
                self._stall(data)
                continue
            if connection is None or connection.transport.is_closing():
                _, connection = await loop.create_connection(Connection, "127.0.0.1", self._port)
            answer = connection.ask(data, kind.until)
            if kind.status is None:
                await asyncio.sleep(0.01)
            elif not (await answer)[9:].startswith(kind.status):
                self.unexpected[name, answer.result()[9:12].decode()] += 1
            if kind.leaves:
                connection.transport.close()
        if connection is not None:
            connection.transport.close()

    def _stall(self, data):
        self.stalled.append(stalled := socket.socket())
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect(("127.0.0.1", self._port))
        stalled.sendall(data)
