"""What an answer looks like, to the byte: the gateway finds usage in it without parsing it."""

import base64
import json
import math
import re
import struct

import pytest

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Say hello."}], "ignore_eos": True, "temperature": 0}
STORY = {"prompt": "Once upon a time", "ignore_eos": True, "temperature": 0}
RUNNING_USAGE = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}


def compact(document):
    return json.dumps(document, separators=(",", ":"), ensure_ascii=False)


def nulls(keys):
    return dict.fromkeys(keys.split())


def usage(prompt, completion):
    return {"prompt_tokens": prompt, "total_tokens": prompt + completion, "completion_tokens": completion}


def opening(answer, prefix, kind, engine):
    assert re.fullmatch(prefix + "-[0-9a-f]{16}", answer["id"])
    return {"id": answer["id"], "object": kind, "created": int(answer["created"]), "model": engine.model}


def fingerprint(answer):
    assert answer["system_fingerprint"].startswith("vllm-")
    return {"system_fingerprint": answer["system_fingerprint"]}


def chunks_of(response):
    assert response.headers["content-type"] == "text/event-stream; charset=utf-8"
    assert response.headers["transfer-encoding"] == "chunked"
    chunks = [json.loads(event.removeprefix("data: ")) for event in response.text.split("\n\n")[:-2]]
    assert response.text == "".join(f"data: {compact(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
    return chunks


async def unmerged_chunks(client, path, body, count):
    """vLLM merges tokens into one chunk when its front end lags, as on a busy machine. Then ask again."""
    for _ in range(5):
        if len(chunks := chunks_of(await client.post(path, json=body))) >= count:
            break
    assert len(chunks) == count
    return chunks


async def test_a_whole_chat_answer(chat_engine, chat_client, salt):
    response = await chat_client.post(CHAT, json=HELLO | {"max_tokens": 3, "cache_salt": salt})
    answer = response.json()
    prompt, text = answer["usage"]["prompt_tokens"], answer["choices"][0]["message"]["content"]
    message = {"role": "assistant", "content": text} | nulls(
        "refusal annotations audio function_call reasoning"
    )
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": "length"}
    details = {"cached_tokens": 0, "created_cache_tokens": prompt // 32 * 32, "multimodal_tokens": None}

    assert response.headers["content-type"] == "application/json"
    assert text.strip()
    assert response.text == compact(
        opening(answer, "chatcmpl", "chat.completion", chat_engine)
        | {"choices": [choice | nulls("stop_reason token_ids routed_experts")], "service_tier": None}
        | fingerprint(answer)
        | {"usage": usage(prompt, 3) | {"prompt_tokens_details": details, "completion_tokens_details": None}}
        | nulls("prompt_logprobs prompt_token_ids prompt_text kv_transfer_params ec_transfer_params metrics")
    )


async def test_a_whole_completion(chat_engine, chat_client):
    response = await chat_client.post(COMPLETIONS, json=STORY | {"max_tokens": 3})
    answer = response.json()
    choice = {"index": 0, "text": answer["choices"][0]["text"], "logprobs": None, "finish_reason": "length"}
    choice |= nulls("stop_reason token_ids prompt_logprobs prompt_token_ids routed_experts")
    details = {"cached_tokens": 0} | nulls("created_cache_tokens multimodal_tokens")

    assert response.text == compact(
        opening(answer, "cmpl", "text_completion", chat_engine)
        | {"choices": [choice], "service_tier": None}
        | fingerprint(answer)
        | {"usage": usage(4, 3) | {"prompt_tokens_details": details, "completion_tokens_details": None}}
        | nulls("kv_transfer_params ec_transfer_params metrics")
    )


async def test_a_chat_stream_has_no_usage_unless_asked(chat_engine, chat_client):
    body = HELLO | {"max_tokens": 2, "stream": True, "stream_options": {"continuous_usage_stats": True}}
    role, first, last = await unmerged_chunks(chat_client, CHAT, body, 3)

    def chunk(delta, **ending):
        choice = {"index": 0, "delta": delta, "logprobs": None} | ending
        return opening(role, "chatcmpl", "chat.completion.chunk", chat_engine) | {"choices": [choice]}

    def content(sent):
        return {"content": sent["choices"][0]["delta"]["content"]}

    assert compact([role, first, last]) == compact(
        [
            chunk({"role": "assistant", "content": ""}, finish_reason=None)
            | nulls("prompt_token_ids prompt_text"),
            chunk(content(first), finish_reason=None, token_ids=None),
            chunk(content(last), finish_reason="length", stop_reason=None, token_ids=None)
            | fingerprint(last),
        ]
    )


async def test_include_usage_adds_a_last_chunk_which_takes_the_fingerprint(chat_engine, chat_client, salt):
    body = HELLO | {"max_tokens": 2, "stream": True, "stream_options": {"include_usage": True}}
    *others, last = chunks_of(await chat_client.post(CHAT, json=body | {"cache_salt": salt}))
    prompt = last["usage"]["prompt_tokens"]
    details = {"cached_tokens": 0, "created_cache_tokens": prompt // 32 * 32}

    assert not any("usage" in chunk or "system_fingerprint" in chunk for chunk in others)
    assert compact(last) == compact(
        opening(last, "chatcmpl", "chat.completion.chunk", chat_engine)
        | {"choices": [], "usage": usage(prompt, 2) | {"prompt_tokens_details": details}}
        | fingerprint(last)
    )


async def test_running_usage_starts_with_the_role_chunk(chat_client):
    *chunks, last = await unmerged_chunks(chat_client, CHAT, HELLO | RUNNING_USAGE | {"max_tokens": 2}, 4)
    prompt = last["usage"]["prompt_tokens"]

    assert [list(chunk)[4:] for chunk in chunks] == [
        ["choices", "usage", "prompt_token_ids", "prompt_text"],
        ["choices", "usage"],
        ["choices", "usage"],
    ]
    assert compact([chunk["usage"] for chunk in chunks]) == compact(
        [usage(prompt, count) | {"completion_tokens_details": None} for count in (0, 1, 2)]
    )


async def test_a_completion_stream(chat_engine, chat_client):
    body = STORY | RUNNING_USAGE | {"max_tokens": 1}
    token, last = chunks_of(await chat_client.post(COMPLETIONS, json=body))
    start = opening(token, "cmpl", "text_completion", chat_engine)
    choice = {"index": 0, "text": token["choices"][0]["text"], "logprobs": None, "finish_reason": "length"}
    total = usage(4, 1) | {"prompt_tokens_details": {"cached_tokens": 0}}

    assert compact([token, last]) == compact(
        [
            start
            | {"choices": [choice | nulls("stop_reason prompt_token_ids token_ids")], "usage": usage(4, 1)},
            start | {"choices": [], "usage": total} | fingerprint(last),
        ]
    )


async def test_running_usage_is_per_choice_and_the_total_counts_each_prompt_once(chat_client):
    body = {"prompt": [[5, 6, 7], [8]], "n": 2, "max_tokens": 2, "ignore_eos": True, "seed": 1}
    *chunks, last = chunks_of(await chat_client.post(COMPLETIONS, json=body | RUNNING_USAGE))

    latest = {chunk["choices"][0]["index"]: chunk["usage"] for chunk in chunks}
    assert latest == {0: usage(3, 2), 1: usage(3, 2), 2: usage(1, 2), 3: usage(1, 2)}
    assert last["usage"].items() >= usage(4, 8).items()


async def test_every_choice_of_a_chat_gets_its_role_first(chat_client):
    body = HELLO | RUNNING_USAGE | {"n": 2, "max_tokens": 1, "temperature": 1, "seed": 1}
    *chunks, last = chunks_of(await chat_client.post(CHAT, json=body))

    roles = [(chunk["choices"][0]["index"], chunk["choices"][0]["delta"].get("role")) for chunk in chunks]
    assert roles[:2] == [(0, "assistant"), (1, "assistant")]
    assert set(roles[2:]) == {(0, None), (1, None)}
    assert last["usage"].items() >= usage(chunks[0]["usage"]["prompt_tokens"], 2).items()


async def test_a_chunk_may_hold_several_tokens(chat_client):
    body = STORY | RUNNING_USAGE | {"max_tokens": 8, "stream_interval": 4}
    chunks = await unmerged_chunks(chat_client, COMPLETIONS, body, 4)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 5, 8, 8]


async def test_a_stream_says_what_the_whole_answer_says(chat_client):
    body = STORY | {"max_tokens": 4}
    whole = (await chat_client.post(COMPLETIONS, json=body)).json()
    chunks = chunks_of(await chat_client.post(COMPLETIONS, json=body | {"stream": True}))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == whole["choices"][0]["text"]


@pytest.mark.parametrize(
    ("path", "body", "tokens"),
    [
        (CHAT, HELLO | {"max_tokens": 5, "max_completion_tokens": 2}, 2),
        (COMPLETIONS, STORY, 16),
        (COMPLETIONS, STORY | {"max_tokens": "3"}, 3),
        (COMPLETIONS, STORY | {"max_tokens": 1, "prompt": ["Once", "upon", "a"]}, 3),
        (COMPLETIONS, STORY | {"max_tokens": 1, "prompt": [5, 6, 7]}, 1),
        (COMPLETIONS, STORY | {"max_tokens": 1, "N": 2, "Stream": True, "model": None}, 1),
    ],
    ids=["newer limit wins", "default limit", "lax types", "prompt list", "token ids", "unknown fields"],
)
async def test_how_much_is_generated(chat_client, path, body, tokens):
    assert (await chat_client.post(path, json=body)).json()["usage"]["completion_tokens"] == tokens


async def test_an_answer_ends_by_itself(chat_client):
    body = {"messages": [{"role": "user", "content": "Say hello."}], "temperature": 0, "max_tokens": 200}
    answer = (await chat_client.post(CHAT, json=body)).json()
    assert answer["choices"][0]["finish_reason"] == "stop"
    assert 0 < answer["usage"]["completion_tokens"] < 200


async def test_the_request_id_names_the_answer_and_the_header_wins(chat_client):
    body = HELLO | {"max_tokens": 1, "request_id": "from-body"}
    by_body = await chat_client.post(CHAT, json=body)
    by_header = await chat_client.post(CHAT, json=body, headers={"X-Request-Id": "from-header"})

    assert [by_body.json()["id"], by_header.json()["id"]] == ["chatcmpl-from-body", "chatcmpl-from-header"]
    assert "x-request-id" not in by_header.headers


async def test_embeddings(embedding_engine, embedding_client):
    response = await embedding_client.post("/v1/embeddings", json={"input": [[5, 6, 7], [8, 9]]})
    answer = response.json()
    first, second = (item["embedding"] for item in answer["data"])
    data = [{"index": i, "object": "embedding", "embedding": each} for i, each in enumerate([first, second])]

    assert compact(answer) == compact(
        opening(answer, "embd", "list", embedding_engine)
        | {"data": data, "usage": usage(5, 0) | nulls("prompt_tokens_details completion_tokens_details")}
    )
    assert response.text.endswith(f'}}],"usage":{compact(answer["usage"])}}}')
    assert first != second
    assert math.hypot(*first) == pytest.approx(1, abs=1e-3)


async def test_base64_embeddings_are_the_same_vector_in_float32(embedding_client):
    async def embed(encoding):
        response = await embedding_client.post(
            "/v1/embeddings", json={"input": "hi", "encoding_format": encoding}
        )
        return response.json()["data"][0]["embedding"]

    floats, packed = await embed("float"), base64.b64decode(await embed("base64"))
    assert struct.unpack(f"<{len(floats)}f", packed) == pytest.approx(floats, abs=1e-6)


async def test_the_model_list(chat_engine, chat_client):
    listing = (await chat_client.get("/v1/models")).json()
    [card] = listing["data"]

    assert listing["object"] == "list"
    assert list(card) == [
        "id",
        "object",
        "created",
        "owned_by",
        "root",
        "parent",
        "max_model_len",
        "permission",
    ]
    assert (card["id"], card["object"], card["max_model_len"]) == (chat_engine.model, "model", 2048)


async def test_health_version_and_metrics_need_no_key(chat_client):
    chat_client.headers.pop("authorization", None)
    health, version, metrics = [await chat_client.get(path) for path in ("/health", "/version", "/metrics")]

    assert (health.status_code, health.content) == (200, b"")
    assert re.fullmatch(r'\{"version":"\d+\.\d+\.\d+[^"]*"\}', version.text)
    assert metrics.headers["content-type"].startswith("text/plain")
