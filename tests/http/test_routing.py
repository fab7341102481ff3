"""The router, and ASGI applications behind it."""

import pytest
from starlette.responses import JSONResponse, StreamingResponse

from llmflow.http.asgi import asgi_handler
from llmflow.http.router import Router
from tests.http.wire import get, head, post


def saying(word):
    async def handler(exchange):
        exchange.respond(200, b"", word)

    return handler


@pytest.mark.parametrize(
    ("method", "target", "status", "body", "allow"),
    [
        (b"GET", b"/a?x", 200, b"a", None),
        (b"HEAD", b"/a", 200, b"", None),
        (b"POST", b"/a", 405, b"method not allowed\n", "GET, HEAD"),
        (b"GET", b"/m/b", 405, b"method not allowed\n", "POST"),
        (b"DELETE", b"/m/c", 200, b"mounted", None),
        (b"GET", b"/a/", 404, b"404 page not found\n", None),
        (b"OPTIONS", b"*", 404, b"404 page not found\n", None),
    ],
)
async def test_routes(serve, method, target, status, body, allow):
    router = Router(
        {"/a": ("GET", saying(b"a")), "/m/b": ("POST", saying(b"b"))}, {"/m/": saying(b"mounted")}
    )
    peer = await (await serve(router.route)).connect()
    answer = await peer.ask(head(target, method=method), method)
    assert (answer.status, answer.body, answer.headers.get("allow")) == (status, body, allow)


@pytest.fixture
def mount(serve):
    async def mount(application):
        return await (await serve(asgi_handler(application, 5))).connect()

    return mount


async def mirror(scope, receive, send):
    body = (await receive())["body"]
    seen = [scope["method"], scope["path"], scope["query_string"].decode(), body.decode()]
    await JSONResponse(seen, 201)(scope, receive, send)


async def test_an_application_gets_the_request_up_to_its_limit(mount):
    peer = await mount(mirror)
    answer = await peer.ask(post(b"12345", b"/a%20b?c=%20"))
    assert (answer.status, answer.json) == (201, ["POST", "/a b", "c=%20", "12345"])
    assert (await peer.ask(post(b"123456"))).status == 413


async def test_head_is_get_to_an_application(mount):
    peer = await mount(mirror)
    bare = await peer.ask(head(method=b"HEAD"), "HEAD")
    assert bare.headers == (await peer.ask(get())).headers


async def test_an_answer_in_parts_is_sent_whole_and_then_the_client_is_gone(mount):
    heard = []

    async def application(scope, receive, send):
        heard.append((await receive())["type"])
        await StreamingResponse(iter([b"a", b"b"]))(scope, receive, send)
        heard.append((await receive())["type"])

    assert (await (await mount(application)).ask(get())).body == b"ab"
    assert heard == ["http.request", "http.disconnect"]


@pytest.mark.parametrize(
    ("start", "status"),
    [
        ({}, 200),
        ({"headers": [(b"Content-Length", b"99"), (b"transfer-encoding", b"chunked")]}, 200),
        ({"headers": [(b"location", b"/\r\nSet-Cookie: a=b")]}, 500),
    ],
)
async def test_an_applications_headers_cannot_break_the_framing(mount, start, status):
    async def application(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, **start})
        await send({"type": "http.response.body", "body": b"ok"})

    peer = await mount(application)
    assert [(await peer.ask(get())).status for _ in range(2)] == [status] * 2
