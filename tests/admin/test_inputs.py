"""Bad input gets a 4xx that names its field, on every store, and changes nothing."""

import asyncio
import json
import os
import sys

from llmflow.admin.routes import ROUTES
from tests.admin.client import OCTOBER, start_admin
from tests.support.gateway import MASTER_KEY, bearer

BUDGET = {"kind": "team", "name": "a", "period": "day", "max_cost": 1}
INCREASE = {"kind": "team", "name": "a", "amount": 1, "expires_at": "2026-11-01T00:00:00Z"}
NAMES = ["", "a b", "a\n", "a\0", "a/b", "\N{KELVIN SIGN}", "\ud800", "x" * 129, 5, ["a"]]
AMOUNTS = [-1, 1.1e15, 10**400, "5", True]
LIMITS = [-1, 2**63, 1.5, "5", True]
TIMES = [
    *("2026-02-30T00:00:00Z", "2026-11-01", "2026-11-01T00:00:00", "2026-10-15T12:00:00Z", "", 5),
    *("0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59-23:00"),
]
ADDRESSES = ["ops", "a@example.org\nBcc: b@example.org", "a@example.org,b@example.org", "A <a@example.org>"]

# A good body, and for some of its fields the values that must be refused.
BODIES = [
    ("POST /orgs", {"name": "C"}, {"name": [*NAMES, None, "a@b", "x" * 65], "share": [0.5]}),
    ("POST /teams", {"name": "c", "org": "A"}, {"name": NAMES, "org": NAMES}),
    ("POST /teams/a/projects", {"name": "p"}, {"name": NAMES}),
    ("POST /users", {"name": "v"}, {"name": NAMES}),
    ("PUT /users/u/roles", {"role": "viewer", "team": "a"}, {"role": ["root", "", None], "team": NAMES}),
    ("PUT /teams/a/models", {}, {"models": ["m", ["none"], ["m\0"], [None], [""]]}),
    ("PUT /teams/a/ceilings", {}, {"rpm": LIMITS, "max_keys": LIMITS, "tags": [["a b"]]}),
    (
        "PUT /teams/a/weight",
        {"weight": 2, "expires_at": "2026-11-01T00:00:00Z"},
        {"weight": [0, 1, 1_000_001, None, *AMOUNTS], "expires_at": [*TIMES, None, "2027-11-01T00:00:00Z"]},
    ),
    ("POST /keys", {"team": "a"}, {"expires_at": TIMES, "owner": NAMES[1:], "models": [["none"]]}),
    ("PATCH /keys/{key}", {}, {"tpm": LIMITS, "expires_at": TIMES, "name": ["\0", "é" * 65], "team": ["b"]}),
    ("POST /keys/{key}/rotate", {}, {"grace_period": ["721h", "-1h", "1d", "9" * 99 + "h", "\0", 5]}),
    (
        "PUT /budgets",
        BUDGET,
        {"kind": ["lab"], "period": ["year", None], "max_cost": [*AMOUNTS, None], "soft_limit": AMOUNTS}
        | {"name": ["", "a\0"], "model": ["m\0", "x" * 257], "keep_other_periods": [1]}
        | {"alert_to": [*([address] for address in ADDRESSES), ["a@example.org"] * 17]},
    ),
    ("PUT /budgets", BUDGET | {"kind": "tag"}, {"name": ["a@b", "a/b"]}),
    ("PUT /budgets", BUDGET | {"kind": "project", "name": "a/p"}, {"name": ["a"]}),
    (
        "POST /budgets/increase",
        INCREASE,
        {"amount": [0, *AMOUNTS], "expires_at": [*TIMES, "2027-11-01T00:00:00Z"]},
    ),
]
QUERIES = {
    "GET /keys?limit=0": "limit",
    "GET /keys?team=a%00": "team",
    "GET /teams?org=%00": "org",
    "GET /audit?actor=%00": "actor",
    f"GET /spend?{OCTOBER}&user=%00": "user",
    "GET /audit?limit=x": "limit",
    "GET /budgets?offset=-1": "offset",
    f"GET /users?offset={2**63}": "offset",
    "DELETE /budgets?name=a": "kind",
    "DELETE /budgets?kind=team&name=%00": "name",
    "DELETE /budgets?kind=team&name=a&model=%00": "model",
    "DELETE /budgets?kind=team&name=a&period=year": "period",
    "DELETE /users/u/roles": "role",
    "GET /spend?from=2026-10-01": "to",
    "GET /spend?from=2026-02-30&to=2026-11-01": "from",
    "GET /usage.csv?from=2026-11-01&to=2026-11-01": "from",
    f"GET /spend?{OCTOBER}&group_by=colour": "colour",
    f"GET /spend?{OCTOBER}&format=xml": "format",
    "GET /lending?from=2026-10-01T08:00:00Z&to=2026-11-01": "from",
    "GET /lending?from=2026-10-01&to=2026-11-01T00:00:00%2B01:00": "to",
    f"GET /lending?{OCTOBER}&by=week": "by",
    f"GET /lending?{OCTOBER}&format=table": "format",
}


async def send_bytes(admin, request, content, headers=None):
    method, path = request.split()
    headers = bearer(MASTER_KEY) | (headers or {})
    return await admin.running.http.request(method, "/admin" + path, content=content, headers=headers)


async def test_a_bad_field_is_named_and_nothing_changes(admin):
    await admin.user("u")
    await admin.budget("team", "a")
    key, trail = await admin.key(), await admin("GET /audit")

    for template, good, faults in BODIES:
        request = template.format(key=key["id"])
        for field, values in (faults | {"colour": [1, None]}).items():
            for value in values:
                answer = await send_bytes(admin, request, json.dumps(good | {field: value}))
                assert answer.status_code == 400, (request, field, value, answer.text)
                assert field in answer.json()["error"]["message"], (request, value)
        for content in b"[]", b"{", b"{}{}", b'{"name":NaN}', b'{"name":"\xff"}', b'{"name":' + b"[" * 60_000:
            assert (await send_bytes(admin, request, content)).status_code == 400, (request, content[:20])
    for request, field in QUERIES.items():
        status, message = await admin.refusal(request)
        assert (status, field in message) == (400, True), (request, message)

    assert await admin("GET /audit") == trail


async def test_refusals_say_what_is_expected(admin):
    assert await admin.refusal("POST /keys", {"team": "a", "tags": ["x", "y z"]}) == (
        400,
        "tags[1]: must be 1 to 64 of A-Z, a-z, 0-9, '_', '.' and '-'",
    )
    assert await admin.refusal("PUT /budgets", BUDGET | {"period": "year"}) == (
        400,
        "period: must be one of day, week, month, grant",
    )
    infinite = await send_bytes(admin, "PUT /budgets", json.dumps(BUDGET).replace("1}", "1e400}"))
    assert infinite.json()["error"]["message"] == "max_cost: number out of range"
    for number in "nan", "inf", "-inf":
        answer = await send_bytes(admin, "PUT /budgets", json.dumps(BUDGET | {"max_cost": float(number)}))
        assert answer.json()["error"]["message"] == "max_cost: NaN and Infinity are not allowed"


async def test_text_that_is_no_name_is_unknown(admin):
    await admin.user("u")
    paths = ["/orgs/{}", "/teams/{}", "/teams/a/projects/{}", "/keys/{}", "/users/{}", "/users/u/tokens/{}"]

    for path in *paths, "/users/{}/roles?role=proxy_admin":
        for text in "%00", "%ff", "a%0A", "x" * 5000:
            await admin("DELETE " + path.format(text), status=404)


async def test_a_body_of_64_kib_is_read_under_any_content_type_and_in_any_case(admin):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    body = b'{"NAME": "C"}'.ljust(65_536)

    assert (await send_bytes(admin, "POST /orgs", body + b" ", form)).status_code == 413
    assert (await send_bytes(admin, "POST /orgs", body, form)).json() == {"name": "C", "share": 0}


async def test_schemathesis_finds_no_server_error_and_no_answer_that_the_document_denies(
    start_gateway, upstream, store_settings, tmp_path
):
    admin = await start_admin(start_gateway, upstream, store=store_settings, auth_failures_per_minute=0)
    await admin.user("u", "member a")
    await admin("POST /teams/a/projects", {"name": "p"})
    await admin.budget("team", "a", soft_limit=1)
    key = await admin.key(project="p", owner="u", tags=["t"], expires_at="2027-01-01T00:00:00Z")
    await admin.chat(key)
    known = {"path.team": "a", "path.user": "u", "path.key_id": key["id"]}  # so that bodies get past the 404
    lines = [f'"{name}" = "{value}"' for name, value in known.items()]
    (tmp_path / "schemathesis.toml").write_text("\n".join(["[parameters]", *lines]))
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"

    run = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "schemathesis.cli", "run", admin.running.url + "/admin/openapi.json"),
        *("--header", f"Authorization: Bearer {MASTER_KEY}", "--checks", checks, "--seed", "1"),
        *("--phases", "examples,fuzzing", "--max-examples", "12", "--no-shrink", "--no-color"),
        *("--request-timeout", "60"),  # the first report starts a child process, slowly on a busy machine
        cwd=tmp_path,
        env=os.environ | {"NO_PROXY": "*", "no_proxy": "*"},
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    try:
        output = (await run.communicate())[0].decode()
    finally:
        if run.returncode is None:
            run.kill()

    assert run.returncode == 0, output
    assert f"Tested: {len(ROUTES)}" in output, output
