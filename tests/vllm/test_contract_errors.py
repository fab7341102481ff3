"""How an engine refuses. The status, `type` and `param` are the contract; the words are not."""

import pytest

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 1}
TOO_LONG = "a " * 2100


def refusal(response):
    assert response.headers["content-type"] == "application/json"
    error = response.json()["error"]
    assert list(error) == ["message", "type", "param", "code"]
    assert error["message"]
    assert error["code"] == response.status_code
    return response.status_code, error["type"], error["param"]


@pytest.mark.parametrize(
    ("change", "kind", "param"),
    [
        ({"messages": [{"role": "user", "content": TOO_LONG}]}, "BadRequestError", "input_tokens"),
        ({"max_tokens": 5000}, "BadRequestError", "max_tokens"),
        ({"max_tokens": 5000, "stream": True}, "BadRequestError", "max_tokens"),
        ({"max_completion_tokens": 5000}, "BadRequestError", "max_completion_tokens"),
        ({"max_tokens": 0}, "BadRequestError", "max_tokens"),
        ({"min_tokens": 2}, "BadRequestError", None),
        ({"n": 0}, "BadRequestError", None),
        ({"n": 2, "temperature": 0}, "BadRequestError", None),
        ({"stream_options": {"include_usage": True}}, "BadRequestError", "stream_options"),
        ({"cache_salt": "YQ/+"}, "BadRequestError", "cache_salt"),
        ({"cache_salt": "a" * 129}, "BadRequestError", "cache_salt"),
        ({"temperature": "hot"}, "Bad Request", "body.temperature"),
        ({"priority": None}, "Bad Request", "body.priority"),
        ({"priority": 2**63}, "Bad Request", "body.priority"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
async def test_a_bad_field_is_a_400(chat_client, change, kind, param):
    assert refusal(await chat_client.post(CHAT, json=HELLO | change)) == (400, kind, param)


async def test_a_missing_field_is_named(chat_client):
    assert refusal(await chat_client.post(CHAT, json={})) == (400, "Bad Request", "body.messages")


async def test_broken_json_is_a_400(chat_client):
    response = await chat_client.post(CHAT, content='{"model":', headers={"Content-Type": "application/json"})
    assert refusal(response) == (400, "Bad Request", "body.9")


async def test_the_body_must_be_declared_as_json(chat_client):
    response = await chat_client.post(CHAT, content='{"messages":[]}', headers={"Content-Type": "text/plain"})
    assert refusal(response)[0] == 400


async def test_a_lone_surrogate_in_a_message_is_a_400(chat_client):
    body = rb'{"messages":[{"role":"user","content":"cut \ud83d"}],"max_tokens":1}'
    response = await chat_client.post(CHAT, content=body, headers={"Content-Type": "application/json"})
    assert refusal(response) == (400, "BadRequestError", None)


async def test_an_empty_prompt_is_a_400(chat_client):
    assert refusal(await chat_client.post("/v1/completions", json={"prompt": ""}))[0] == 400


async def test_an_unknown_model_is_told_the_served_name(chat_engine, chat_client):
    response = await chat_client.post(CHAT, json=HELLO | {"model": "nope"})
    assert refusal(response) == (404, "NotFoundError", "model")
    assert chat_engine.model in response.json()["error"]["message"]


async def test_an_input_too_long_to_embed_is_a_400(embedding_client):
    response = await embedding_client.post("/v1/embeddings", json={"input": TOO_LONG})
    assert refusal(response) == (400, "BadRequestError", "input_tokens")


async def test_only_the_bearer_key_is_accepted(chat_engine, chat_client):
    if not chat_engine.key:
        pytest.skip("this server was started without a key")
    del chat_client.headers["authorization"]
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"x-api-key": chat_engine.key}):
        response = await chat_client.get("/v1/models", headers=headers)
        assert (response.status_code, response.text) == (401, '{"error":"Unauthorized"}')


async def test_an_unknown_route_or_method(chat_client):
    route, method = await chat_client.post("/v1/nothing", json={}), await chat_client.get(CHAT)
    assert (route.status_code, route.text) == (404, '{"detail":"Not Found"}')
    assert (method.status_code, method.text) == (405, '{"detail":"Method Not Allowed"}')
