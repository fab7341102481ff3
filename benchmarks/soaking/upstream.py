"""An upstream that answers at once with ready-made bytes. A word in the prompt says how."""

import asyncio
import re

import uvloop

USAGE = b'"usage":{"prompt_tokens":80,"completion_tokens":%d,"prompt_tokens_details":{"cached_tokens":16}}'


def whole(status, body):
    head = b"HTTP/1.1 %d X\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    return head % (status, len(body)) + body


def event(data):
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


def delta(count, text=b"word"):
    return event(b'{"choices":[{"index":0,"delta":{"content":"%b"}}],%b}' % (text, USAGE % count))


BEGUN = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n" + delta(1)
ANSWERS = {
    b"whole": whole(200, b'{"choices":[{"index":0,"message":{"content":"word"}}],%b}' % (USAGE % 1)),
    b"stream": BEGUN + delta(2) + event(b'{"choices":[],%b}' % (USAGE % 2)) + event(b"[DONE]") + b"0\r\n\r\n",
    b"embed": whole(200, b'{"data":[{"embedding":[0.5]}],"usage":{"prompt_tokens":80}}'),
    b"refuse": whole(400, b'{"error":{"message":"no","code":400}}'),
    b"fail": whole(500, b'{"error":{"message":"no","code":500}}'),
    b"break": BEGUN,
    b"linger": BEGUN,
    b"silence": b"",
    b"flood": BEGUN + delta(2, b"word " * 2000) * 100,
}
LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)
ORDER = re.compile(rb"please_([a-z]+)")


class Upstream(asyncio.Protocol):
    def connection_made(self, transport):
        self._transport, self._data = transport, b""

    def data_received(self, data):
        self._data += data
        head, blank, body = self._data.partition(b"\r\n\r\n")
        length = LENGTH.search(head)
        if not blank or (length and len(body) < int(length[1])):
            return
        self._data = b""
        if head.startswith(b"GET"):  # a probe, or a look at gauges that it does not have
            self._transport.write(whole(200 if b" /health " in head else 404, b"{}"))
            self._transport.close()  # or the gateway's sockets would depend on when it last looked
            return
        order = ORDER.search(body)[1]
        self._transport.write(ANSWERS[order])
        if order == b"break":
            self._transport.close()


def serve_upstream(ports):
    async def serve():
        for port in ports:
            await asyncio.get_running_loop().create_server(Upstream, "127.0.0.1", port)
        await asyncio.Future()

    uvloop.run(serve())
