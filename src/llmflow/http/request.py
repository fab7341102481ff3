"""Bytes to requests. llhttp does the parsing; this adds the limits and the refusals that it leaves to us."""

from collections import deque
from urllib.parse import unquote

import httptools

from llmflow.errors import Refusal


class Request:
    """A request as far as it has arrived. Header names are lower case; repeats are joined by commas."""

    __slots__ = ("body", "complete", "fault", "headers", "keep_alive", "method", "path", "query", "version")

    def __init__(self) -> None:
        self.method = ""
        self.path = ""
        self.query = b""
        self.version = "1.1"
        self.headers: dict[bytes, bytes] = {}
        self.keep_alive = False
        self.body = bytearray()
        self.complete = False
        self.fault: Refusal | None = None


class RequestReader:
    """Puts a request in `arrived` once its head is whole, and goes on filling its body.

    After a fault the stream has no boundaries that can be trusted: the request carries the fault, and
    all later bytes are ignored.
    """

    def __init__(self, max_header_bytes: int) -> None:
        self.arrived: deque[Request] = deque()
        self.in_head = False
        self._max_header_bytes = max_header_bytes
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._request = Request()
        self._in_body = False
        self._target = b""
        self._head_bytes = 0
        self._bytes_without_progress = 0

    def feed(self, data: bytes) -> None:
        if self._parser is None:
            return
        # llhttp reports a header only when it ends, so an endless one must be caught from outside.
        self._bytes_without_progress += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade()
            self.feed(data[upgrade.args[0] :])
        except httptools.HttpParserCallbackError as error:
            if not isinstance(error.__context__, Refusal):
                raise
            self.fail(error.__context__)
        except httptools.HttpParserError as error:
            self.fail(Refusal(400, f"malformed HTTP request: {error}"))
        if self._bytes_without_progress > self._max_header_bytes:
            self.fail(self._head_too_large())

    def fail(self, fault: Refusal) -> None:
        if self._parser is None:
            return
        if not self._in_body:
            self._request = Request()
            self.arrived.append(self._request)
        self._request.fault = fault
        self.stop()

    def stop(self) -> None:
        self._parser = None  # which also breaks the cycle between the parser and its callbacks
        self.in_head = False

    @property
    def in_message(self) -> bool:
        return self.in_head or self._in_body

    def on_message_begin(self) -> None:
        if not self._in_body:
            self._request = Request()
            self.in_head = True
            self._target = b""
            self._head_bytes = self._bytes_without_progress = 0

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._in_body:
            return  # a trailer must not pass for a header
        self._head_bytes += len(name) + len(value) + 4
        if self._head_bytes > self._max_header_bytes:
            raise self._head_too_large()
        headers = self._request.headers
        name = name.lower()
        if name in headers:
            headers[name] += (b"; " if name == b"cookie" else b", ") + value.rstrip()
        else:
            headers[name] = value.rstrip()

    def on_headers_complete(self) -> None:
        if self._in_body or self._parser is None:
            return
        if self._head_bytes + len(self._target) > self._max_header_bytes:
            raise self._head_too_large()
        request = self._request
        request.method = self._parser.get_method().decode()
        request.version = self._parser.get_http_version()
        request.keep_alive = self._parser.should_keep_alive()
        _check_head(request)
        request.path, request.query = _split_target(self._target)
        self.in_head = False
        self._in_body = True
        self._bytes_without_progress = 0
        self.arrived.append(request)

    def on_body(self, part: bytes) -> None:
        self._request.body += part
        self._bytes_without_progress = 0

    def on_message_complete(self) -> None:
        if self._parser is not None and not self._parser.should_upgrade():
            self._request.complete = True
            self._in_body = False
            self._bytes_without_progress = 0

    def _decline_upgrade(self) -> None:
        """Read the body of a request with `Upgrade` (Java's client sends `h2c`), which httptools skips.

        A new parser is given a head that has the same framing and no upgrade. The callbacks ignore that
        head, since a body is being read.
        """
        headers = self._request.headers
        if b"transfer-encoding" in headers:
            framing = b"Transfer-Encoding: chunked"
        else:
            framing = b"Content-Length: " + headers.get(b"content-length", b"0")
        self._parser = httptools.HttpRequestParser(self)
        self.feed(b"POST / HTTP/1.1\r\n" + framing + b"\r\n\r\n")

    def _head_too_large(self) -> Refusal:
        return Refusal(431, f"request headers too large (max_header_bytes is {self._max_header_bytes})")


def _check_head(request: Request) -> None:
    headers = request.headers
    coding = headers.get(b"transfer-encoding")
    if request.version == "1.1":
        host = headers.get(b"host")
        if host is None or b"," in host:
            raise Refusal(400, "an HTTP/1.1 request needs exactly one Host header")
        if coding is not None and coding.lower() != b"chunked":
            raise Refusal(400, "the only Transfer-Encoding accepted is chunked")
        if b"expect" in headers and headers[b"expect"].lower() != b"100-continue":
            raise Refusal(417, "the only Expect accepted is 100-continue")
    elif request.version != "1.0":
        raise Refusal(505, f"HTTP/{request.version} is not supported: use HTTP/1.1")
    elif coding is not None:
        raise Refusal(400, "an HTTP/1.0 request cannot have a Transfer-Encoding")
    if request.method == "CONNECT":
        raise Refusal(400, "CONNECT is not supported")


def _split_target(target: bytes) -> tuple[str, bytes]:
    if target.startswith(b"/") or target == b"*":
        path, _, query = target.partition(b"?")
    else:
        try:
            url = httptools.parse_url(target)
        except httptools.HttpParserInvalidURLError:
            raise Refusal(400, "malformed HTTP request: invalid target") from None
        path, query = url.path or b"/", url.query or b""
    text = path.decode(errors="replace")
    return (unquote(text) if "%" in text else text), query
