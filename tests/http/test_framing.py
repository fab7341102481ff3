"""What the server accepts as a request, and what it refuses."""

import pytest

from tests.http.wire import BODY_LIMIT, CHUNKED, MEGABYTE, chunks, get, head, length, post

H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
END = chunks(b"")

BAD_HEADS = {
    "length, then coding": head(headers=length(5) + CHUNKED),
    "coding, then length": head(headers=CHUNKED + length(5)),
    "length and coding with an upgrade": head(headers=H2C + length(5) + CHUNKED),
    "equal lengths": head(headers=length(5) + length(5)),
    "different lengths": head(headers=length(5) + length(0)),
    **{
        f"length {value!r}": head(headers=b"Content-Length: %b\r\n" % value)
        for value in (b"+5", b"-5", b"5, 5", b"0x5", b"5 5", b"1_0", b"", b"9" * 30)
    },
    **{
        f"coding {value!r}": head(headers=b"Transfer-Encoding: %b\r\n" % value)
        for value in (
            b"gzip",
            b"identity",
            b"gzip, chunked",
            b"chunked, gzip",
            b"xchunked",
            b"chunked;a",
            b"",
        )
    },
    "odd coding with an upgrade": head(headers=H2C + b"Transfer-Encoding: gzip\r\n"),
    "coding twice": head(headers=CHUNKED + CHUNKED),
    "coding in HTTP/1.0": head(headers=CHUNKED, version=b"1.0"),
    "space before the colon": head(headers=b"Content-Length : 5\r\n"),
    "folded line": head(headers=b"A: b\r\n c\r\n"),
    "bare LF in a header": head(headers=b"A: b\nContent-Length: 5\r\n"),
    "bare CR in a header": head(headers=b"A: b\rContent-Length: 5\r\n"),
    "bare LF throughout": b"GET /echo HTTP/1.1\nHost: h\n\n",
    "bare LF as the blank line": b"GET /echo HTTP/1.1\r\nHost: h\r\n\n",
    "NUL": head(headers=b"A: \0\r\n"),
    "no host": b"GET /echo HTTP/1.1\r\n\r\n",
    "two hosts": head(headers=b"Host: h\r\n"),
    "two hosts in HTTP/1.0": head(headers=b"Host: h\r\n", version=b"1.0"),
    "a path in the host": b"GET /echo HTTP/1.1\r\nHost: h/admin\r\n\r\n",
    "a space in the host": b"GET /echo HTTP/1.1\r\nHost: h i\r\n\r\n",
    "relative target": get(b"echo"),
    "absolute target without a host": get(b"http://"),
    "CONNECT": head(b"h:443", method=b"CONNECT"),
    "unknown method": head(method=b"BREW"),
    "TLS": b"\x16\x03\x01\x02\x00\x01",
    "HTTP/2 preface": b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
}

BAD_CHUNKS = [
    b"z\r\n",
    b"\r\n",
    b"+1\r\nx\r\n",
    b"-1\r\nx\r\n",
    b"0x1\r\nx\r\n",
    b"0_1\r\nx\r\n",
    b" 1\r\nx\r\n",
    b"1 \r\nx\r\n",
    b"1\nx\r\n",
    b"1\r\nx\n",
    b"1\r\nxx\r\n",
    b"1;a\nb\r\nx\r\n",
    b"1;a\rb\r\nx\r\n",
    b"0\r\n\n",
    b"0\r\nno colon\r\n",
    b"0\r\nA : b\r\n",
    b"0\r\nA: b\r\n c\r\n",
    b"0\r\nGET /echo HTTP/1.1\r\n",
]


@pytest.mark.parametrize("request_", BAD_HEADS.values(), ids=BAD_HEADS)
async def test_a_doubtful_head_is_refused_and_nothing_after_it_is_served(site, peer, request_):
    answer = await peer.ask(request_ + END + get())
    assert (answer.status, answer.closes) == (400, True)
    assert answer.json["error"]["type"] == "invalid_request_error"
    assert await peer.rest() == b""
    assert site.exchanges == []


async def test_bare_line_feeds_are_refused_without_waiting_for_a_blank_line(peer):
    assert (await peer.ask(BAD_HEADS["bare LF throughout"])).status == 400


@pytest.mark.parametrize("request_", [get(version=b"2.0"), b"GET /echo\r\n\r\n"])
async def test_another_version_is_505(peer, request_):
    assert (await peer.ask(request_)).status == 505


@pytest.mark.parametrize("body", BAD_CHUNKS)
async def test_a_doubtful_chunk_is_refused_and_nothing_after_it_is_served(site, peer, body):
    answer = await peer.ask(head(headers=CHUNKED) + body + END + get())
    assert (answer.status, answer.closes) == (400, True)
    assert await peer.rest() == b""
    assert len(site.exchanges) == 1


async def test_a_fault_in_the_body_does_not_come_before_the_handlers_own_refusal(peer):
    answer = await peer.ask(head(b"/refuse", CHUNKED) + b"z\r\n")
    assert (answer.status, answer.closes) == (401, True)


async def test_chunks_may_have_extensions_and_trailers(peer):
    body = b'00A;a=b;c="d e"\r\n0123456789\r\n4 ;x\r\n\r\n\r\n\r\n0;last\r\nSum: 1\r\nEmpty:\r\n\r\n'
    await peer.push(head(headers=b"Transfer-Encoding: Chunked\r\n") + body + post(b"next"))
    assert (await peer.answer()).body == b"0123456789\r\n\r\n"
    assert (await peer.answer()).body == b"next"


async def test_a_trailer_does_not_pass_for_a_header(peer):
    answer = await peer.ask(head(b"/", CHUNKED) + b"0\r\nAuthorization: x\r\nConnection: close\r\n\r\n")
    assert "authorization" not in answer.json
    assert (await peer.ask(post(b"next"))).body == b"next"


@pytest.mark.parametrize(("extra", "status"), [(b"", 200), (b"x", 413)])
@pytest.mark.parametrize("chunked", [False, True])
async def test_the_body_limit_is_exact(peer, chunked, extra, status):
    body = MEGABYTE + extra
    assert len(MEGABYTE) == BODY_LIMIT
    request = head(headers=CHUNKED) + chunks(body[:9], body[9:], b"") if chunked else post(body)
    assert (await peer.ask(request)).status == status


async def test_a_length_may_have_any_number_of_leading_zeros(peer):
    assert (await peer.ask(head(headers=b"Content-Length: %b2 \r\n" % (b"0" * 5000)) + b"hi")).body == b"hi"


async def test_headers_are_lower_cased_trimmed_and_joined(peer):
    headers = b"X-Tag:  a \r\nCookie: a=1\r\nx-tag:\tb\r\nEmpty:\r\nX-TAG: c\r\nCookie: b=2\r\n"
    seen = (await peer.ask(get(b"/", headers))).json
    assert (seen["x-tag"], seen["cookie"], seen["empty"]) == ("a, b, c", "a=1; b=2", "")
    assert "x-tag" not in (await peer.ask(get(b"/"))).json


@pytest.mark.parametrize("host", [b"", b"example.org:8080", b"[::1]:80", b"my_service"])
async def test_hosts_that_are_accepted(peer, host):
    assert (await peer.ask(b"GET / HTTP/1.1\r\nHost: %b\r\n\r\n" % host)).json["host"] == host.decode()


@pytest.mark.parametrize(
    ("target", "path", "query"),
    [
        (b"/a%20%C3%A9/?x=%20&y=?", "/a é/", "x=%20&y=?"),
        (b"/%ff/", "/\ufffd/", ""),
        (b"http://example.org/a/?x=1", "/a/", "x=1"),
        (b"https://[::1]:8443", "/", ""),
    ],
)
async def test_targets(peer, target, path, query):
    seen = (await peer.ask(get(target))).json
    assert (seen["path"], seen["query"]) == (path, query)


@pytest.mark.parametrize(("framing", "body"), [(length(2), b"hi"), (CHUNKED, chunks(b"h", b"i", b""))])
async def test_an_upgrade_is_declined_and_its_body_read(peer, framing, body):
    await peer.send(head(headers=H2C + framing), body + get(headers=H2C) + post(b"next"))
    assert [(await peer.answer()).body for _ in range(3)] == [b"hi", b"", b"next"]


async def test_many_upgrades_in_one_read(peer):
    bodies = [b"%d" % number for number in range(1100)]  # more than Python's stack has frames
    await peer.push(b"".join(post(body, headers=H2C) for body in bodies))
    assert [(await peer.answer()).body for _ in bodies] == bodies


async def test_blank_lines_between_requests_are_passed_over(peer):
    await peer.push(b"\r\n" + post(b"a") + b"\r\n\r\n" + post(b"b"))
    assert [(await peer.answer()).body for _ in range(2)] == [b"a", b"b"]


@pytest.mark.parametrize(("size", "status"), [(1024, 200), (1025, 431)])
async def test_the_header_limit_is_the_servers_to_set(serve, size, status):
    peer = await (await serve(max_header_bytes=1024)).connect()
    padding = b"x" * (size - len(get(headers=b"A: \r\n")))
    assert (await peer.ask(get(headers=b"A: %b\r\n" % padding))).status == status


@pytest.mark.parametrize(
    "request_",
    [
        get(b"/?" + b"q" * 900_000),
        get(b"/", b"A: " + b"v" * 900_000 + b"\r\n"),
        get(b"/", b"".join(b"h%d: v\r\n" % number for number in range(20_000))),
        get(b"/", b"a:\r\n" * 200_000),
        head(b"/", CHUNKED) + b"1;" + b"e" * 900_000 + b"\r\nx\r\n" + END,
        head(b"/", CHUNKED) + b"1\r\nx\r\n" * 50_000 + END,
    ],
    ids=["target", "value", "names", "repeats", "extension", "chunks"],
)
async def test_there_is_no_hidden_limit(serve, request_):
    peer = await (await serve(max_header_bytes=1 << 20)).connect()
    assert (await peer.ask(request_)).status == 200
