"""Turns a connection's bytes into requests, one request at a time.

llhttp parses the heads. It never says where in the bytes a message ends, which an exact header limit and a
bounded read-ahead both need, and httptools skips the body of a request with `Upgrade` (Java's client sends
`h2c`). So llhttp is given each head alone, and the bodies are framed here.
"""

import re
from contextlib import suppress
from enum import Enum, auto
from urllib.parse import unquote
from weakref import WeakValueDictionary

import httptools
from msgspec import Struct

from llmflow.errors import ApiError

LINES_PER_STEP = 500  # of a chunked body: a millisecond or two, after which other connections are served
HEAD_BYTES_PER_STEP = 4 << 10  # likewise; few heads are longer
PARSED_LINE_BYTES = 128  # what a header takes in memory besides its text
SMALL_HEAD_BYTES = 8 << 10  # in memory
LENGTH_DIGITS = 11  # the most in a known head's Content-Length

_CR_LF = frozenset(b"\r\n")
_NOT_BLANK = re.compile(rb"[^\r\n]")
_NOT_IN_A_HOST = re.compile(rb"[\s,/\\?#@]")
_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]+)(?:[ \t]*;[\t -~\x80-\xff]*)?\r\n")
_LENGTH = re.compile(rb"\r\ncontent-length: ([0-9]+)\r\n", re.IGNORECASE)
_TRAILER = re.compile(rb"[\w!#$%&'*+.^`|~-]+:[\t -~\x80-\xff]*\r\n")


class RequestHead(Struct):
    """A request's line and headers. Requests share a head if only their Content-Length differs.

    Header names are lower case, and repeats are joined by commas. Content-Length is left out.
    """

    method: str = ""
    path: str = ""
    query: bytes = b""
    version: str = "1.1"
    keep_alive: bool = False
    headers: dict[bytes, bytes] = {}
    # The handler leaves a key's hash here, and so hashes it only once. An internal request has a key's id.
    credential: bytes | str | None = None


class IncomingRequest(Struct):
    """A request as far as it has arrived."""

    head: RequestHead
    length: int = 0  # of the body, if the head declares it
    body: bytes | bytearray = b""
    complete: bool = False
    head_fault: ApiError | None = None
    body_fault: ApiError | None = None


class KnownHead(Struct, weakref=True):
    """A head that was parsed before, and its bytes, cut around the digits of its Content-Length.

    On a kept connection a peer sends the same dozen headers every time, and only that number differs.
    Recognising the headers takes a fraction of the time that parsing them does.
    """

    before: bytes
    after: bytes
    head: RequestHead


# The heads that a server's connections know, by `before` and `after`. A client's many connections send the
# same head, which takes several kilobytes once parsed, so they share it. An entry ends with its last user.
KnownHeads = WeakValueDictionary[tuple[bytes, bytes], KnownHead]


class _ChunkLine(Enum):
    """The kind of line that a chunked body has next."""

    SIZE = auto()
    END_OF_CHUNK = auto()
    TRAILER = auto()


class RequestReader:
    """Sets `request` once a head is whole, and goes on filling its body. Later bytes wait for `next`.

    After a fault the stream has no boundaries that can be trusted: the request carries the fault, and
    all later bytes are ignored.
    """

    __slots__ = (
        "_allowance", "_known", "_known_heads", "_max_header_bytes", "_missing", "_next_line", "_parser",
        "_stopped", "behind", "head_bytes", "request", "unparsed",
    )  # fmt: skip

    def __init__(self, max_header_bytes: int, known_heads: KnownHeads) -> None:
        self.request: IncomingRequest | None = None
        self.unparsed = bytearray()
        self.behind = False  # parsing stopped at the end of a step, and the caller must call `catch_up`
        self.head_bytes = 0  # the memory that the largest head took, unless all have been small
        self._max_header_bytes = max_header_bytes
        self._stopped = False
        self._parser: _HeadParser | None = None  # while a head arrives
        self._allowance = 0  # what the limit leaves of the head, of a chunk's size line or of the trailers
        self._missing = 0  # bytes of the body, or of the chunk
        self._next_line: _ChunkLine | None = None
        self._known: KnownHead | None = None  # the latest head, unless another has begun since
        self._known_heads = known_heads

    @property
    def in_head(self) -> bool:
        return self._parser is not None

    def feed(self, data: bytes) -> None:
        if self.unparsed:
            self.unparsed += data
            self.catch_up()
            return
        known, size = self._known, len(data)
        used = 0 if known is None or self.request is not None else self._take_known(known, data)
        if used < size and (used := self._parse(data, used)) < size:
            self.unparsed += data[used:]

    def next(self) -> None:
        """Move on from a complete request."""
        self.request = None
        if self.unparsed:
            self.catch_up()

    def fail(self, fault: ApiError) -> None:
        """Give up on the request that has partly arrived, if there is one."""
        if self._parser is not None:
            head = self._parser.head
            with suppress(ApiError):  # The path, if that much has come, decides the error's format.
                head.path, _ = _split_target(self._parser.target)
            self.request = IncomingRequest(head, head_fault=fault)
            self.stop()
        elif self.request is not None and not (self.request.complete or self._stopped):
            self.request.body_fault = fault
            self.stop()

    def discard(self, fault: ApiError) -> None:
        """Give up on the request, even if it is whole, and free its body."""
        if (request := self.request) is not None and (request.body or not request.complete):
            request.body, request.complete, request.body_fault = b"", False, fault
        self.stop()

    def stop(self) -> None:
        self._stopped = True
        self._parser = self._known = None
        self.unparsed = bytearray()

    def catch_up(self) -> None:
        used = self._parse(self.unparsed, 0)
        del self.unparsed[:used]

    def _take_known(self, known: KnownHead, data: bytes) -> int:
        """If `data` begins with this head, take the head and its body. Return the number of bytes used."""
        start = len(known.before)
        stop = data.find(b"\r", start, start + LENGTH_DIGITS + 1)
        if not (data.startswith(known.before) and data.startswith(known.after, stop)):
            return 0
        if not (digits := data[start:stop]).isdigit():
            return 0
        at, length = stop + len(known.after), int(digits)
        body = data[at : at + length]
        self._missing = missing = length - len(body)
        self.request = IncomingRequest(known.head, length, body, not missing)
        return at + length - missing

    def _parse(self, data: bytes | bytearray, at: int) -> int:
        """Parse from the offset `at`, and return the offset that was reached. So does each helper below."""
        size, lines = len(data), 0
        self.behind = False
        if self._stopped:
            return size
        try:
            while at < size:
                request = self.request
                if request is None:
                    start, at = at, self._take_head(data, at)
                    if self._parser is not None and at - start == HEAD_BYTES_PER_STEP and at < size:
                        self.behind = True
                        break
                elif request.complete:
                    break
                elif self._missing:
                    part = data[at : at + self._missing]
                    if not request.body:
                        request.body = part  # A body that comes in one read is not copied again.
                    elif isinstance(request.body, bytearray):
                        request.body += part
                    else:
                        request.body = bytearray().join((request.body, part))
                    at += len(part)
                    self._missing -= len(part)
                    request.complete = not self._missing and self._next_line is None
                elif lines == LINES_PER_STEP:
                    self.behind = True
                    break
                elif end := self._take_chunk_line(request, data, at):
                    at, lines = end, lines + 1
                else:
                    break
        except ApiError as fault:
            self.fail(fault)
            return size
        return at

    def _take_head(self, data: bytes | bytearray, at: int) -> int:
        if data[at] not in _CR_LF:
            blank = data.find(b"\r\n\r\n", at, at + HEAD_BYTES_PER_STEP)
            end = len(data) if blank < 0 else blank + 4
        elif self._parser is not None:
            end = at + 1  # The blank line may have begun in the last read.
        else:
            start = _NOT_BLANK.search(data, at)  # Some clients send a blank line after a body.
            return start.start() if start else len(data)
        whole = self._parser is None
        if self._parser is None:
            self._parser, self._allowance, self._known = _HeadParser(), self._max_header_bytes, None
        end = min(end, at + self._allowance, at + HEAD_BYTES_PER_STEP)
        self._allowance -= end - at
        self._parser.size += 2 * (end - at) + PARSED_LINE_BYTES * data.count(b"\n", at, end)
        if self._parser.size > SMALL_HEAD_BYTES:
            self.head_bytes = max(self.head_bytes, self._parser.size)
        if head := self._parser.feed(data[at:end]):
            if whole and self._allowance >= LENGTH_DIGITS and (length := _LENGTH.search(data, at, end)):
                around = bytes(data[at : length.start(1)]), bytes(data[length.end(1) : end])
                self._known = self._known_heads.setdefault(around, KnownHead(*around, head))
            self._accept(head)
        elif not self._allowance:
            raise self._too_large("headers")
        return end

    def _accept(self, head: RequestHead) -> None:
        self._parser = None
        if b"transfer-encoding" in head.headers:
            self.request = IncomingRequest(head)
            self._expect(_ChunkLine.SIZE)
        else:
            # llhttp has checked the digits, but allows more leading zeros than `int` does.
            length = int(head.headers.pop(b"content-length", b"").lstrip(b"0") or 0)
            shared = self._known.head if self._known else head
            self.request = IncomingRequest(shared, length, complete=not length)
            self._missing, self._next_line = length, None

    def _take_chunk_line(self, request: IncomingRequest, data: bytes | bytearray, at: int) -> int | None:
        """Return None until the line is whole. Extensions and trailers are checked, and dropped."""
        end = data.find(b"\n", at, at + self._allowance) + 1
        if not end:
            if len(data) - at >= self._allowance:
                raise self._too_large("trailers" if self._next_line is _ChunkLine.TRAILER else "chunk header")
            return None
        line = data[at:end]
        if self._next_line is _ChunkLine.SIZE:
            if not (match := _CHUNK_SIZE.fullmatch(line)):
                raise _malformed("invalid chunk size")
            self._missing = int(match[1], 16)
            self._expect(_ChunkLine.END_OF_CHUNK if self._missing else _ChunkLine.TRAILER)
        elif self._next_line is _ChunkLine.END_OF_CHUNK:
            if line != b"\r\n":
                raise _malformed("a chunk does not end where its size says")
            self._expect(_ChunkLine.SIZE)
        elif line == b"\r\n":
            request.complete = True
        elif _TRAILER.fullmatch(line):
            self._allowance -= len(line)
        else:
            raise _malformed("invalid trailer")
        return end

    def _expect(self, line: _ChunkLine) -> None:
        self._next_line = line
        self._allowance = self._max_header_bytes

    def _too_large(self, what: str) -> ApiError:
        return ApiError(431, f"request {what} too large (max_header_bytes is {self._max_header_bytes})")


class _HeadParser:
    """Parses one head with llhttp, which calls the `on_` methods."""

    def __init__(self) -> None:
        self.head = RequestHead()
        self.target = b""
        self.size = 0  # of the head in memory, roughly
        self._repeats: dict[bytes, list[bytes]] = {}
        self._llhttp = httptools.HttpRequestParser(self)

    def feed(self, data: bytes | bytearray) -> RequestHead | None:
        """Return the head once it is whole. Raises `ApiError` if it is not acceptable."""
        try:
            self._llhttp.feed_data(data)
        except httptools.HttpParserUpgrade:
            pass  # An answer in HTTP/1.1 declines the upgrade.
        except httptools.HttpParserCallbackError:
            raise
        except httptools.HttpParserError as error:
            raise _malformed(str(error)) from None
        head = self.head
        if not head.method:
            return None
        del self._llhttp  # It refers back to this object, and the cycle would wait for a collection.
        for name, values in self._repeats.items():
            head.headers[name] = (b"; " if name == b"cookie" else b", ").join(values)
        _check_head(head)
        head.path, head.query = _split_target(self.target)
        return head

    def on_url(self, part: bytes) -> None:
        self.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        headers = self.head.headers
        name = name.lower()
        if name in headers:  # Repeats are joined at the end, since one by one would take quadratic time.
            self._repeats.setdefault(name, [headers[name]]).append(value.rstrip())
        else:
            headers[name] = value.rstrip()

    def on_headers_complete(self) -> None:
        self.head.method = self._llhttp.get_method().decode()
        self.head.version = self._llhttp.get_http_version()
        self.head.keep_alive = self._llhttp.should_keep_alive()


def _check_head(head: RequestHead) -> None:
    headers = head.headers
    coding = headers.get(b"transfer-encoding")
    if head.version == "1.1":
        if b"host" not in headers:
            raise ApiError(400, "an HTTP/1.1 request needs a Host header")
        if coding is not None and coding.lower() != b"chunked":
            raise ApiError(400, "the only Transfer-Encoding accepted is chunked")
        if b"expect" in headers and headers[b"expect"].lower() != b"100-continue":
            raise ApiError(417, "the only Expect accepted is 100-continue")
    elif head.version != "1.0":
        raise ApiError(505, f"HTTP/{head.version} is not supported: use HTTP/1.1")
    elif coding is not None:
        raise ApiError(400, "an HTTP/1.0 request cannot have a Transfer-Encoding")
    if head.method == "CONNECT":
        raise ApiError(400, "CONNECT is not supported")
    if _NOT_IN_A_HOST.search(headers.get(b"host", b"")):
        raise ApiError(400, "the Host header must name exactly one host")


def _split_target(target: bytes) -> tuple[str, bytes]:
    if target.startswith(b"/") or target == b"*":
        path, _, query = target.partition(b"?")
    else:
        try:
            url = httptools.parse_url(target)
        except httptools.HttpParserInvalidURLError:
            raise _malformed("invalid target") from None
        path, query = url.path or b"/", url.query or b""
    text = path.decode(errors="replace")
    return (unquote(text) if "%" in text else text), query


def _malformed(why: str) -> ApiError:
    return ApiError(400, f"malformed HTTP request: {why}")
