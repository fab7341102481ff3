"""Calls the admin API of a gateway with organisations A (teams a and a2) and B (team b)."""

from llmflow.config.settings import Address, AlertSettings, SmtpSettings, TagSettings
from tests.support.gateway import MASTER_KEY, model, settings

NOW = "2026-10-15T12:00:00Z"
OCTOBER = "from=2026-10-01&to=2026-11-01"
COST = 3.28e-6  # of one answer of the fake upstream
# For tests that raise no alert, so nothing connects to it.
MAIL = AlertSettings(smtp=SmtpSettings(server=Address("127.0.0.1", 0), sender="a@example.org", recipients=()))


async def start_admin(start_gateway, upstream, **changes):
    models = model(upstream.url), model(upstream.url, name="org/n")
    tags = TagSettings(header="X-Tags", allowed=frozenset({"open"}))
    return AdminClient(await start_gateway(settings(*models, tags=tags, **changes)))


class AdminClient:
    def __init__(self, running):
        self.running = running
        self.store = running.gateway.store

    async def send(self, request, body=None, by=MASTER_KEY):
        """`request` is a method and a path."""
        return await self.running.admin(*request.split(" ", 1), body, by)

    async def __call__(self, request, body=None, by=MASTER_KEY, status=None):
        """The JSON of an answer that must have `status`, or else be a success."""
        answer = await self.send(request, body, by)
        assert answer.status_code == status if status else answer.is_success, answer.text
        return answer.json() if answer.content else None

    async def refusal(self, request, body=None, by=MASTER_KEY):
        answer = await self.send(request, body, by)
        return answer.status_code, answer.json()["error"]["message"]

    async def column(self, path, field, by=MASTER_KEY):
        return [row.get(field) for row in await self("GET " + path, by=by)]

    async def user(self, name, *grants):
        """Creates a user and returns their token. A grant is a role, or a role and an org or team."""
        await self("POST /users", {"name": name})
        for grant in grants:
            role, _, scope = grant.partition(" ")
            await self(
                f"PUT /users/{name}/roles", {"role": role, "org" if scope.isupper() else "team": scope}
            )
        return (await self(f"POST /users/{name}/tokens"))["token"]

    async def key(self, team="a", by=MASTER_KEY, **fields):
        return await self("POST /keys", {"team": team, **fields}, by)

    async def budget(self, kind, name, by=MASTER_KEY, **fields):
        return await self(
            "PUT /budgets", {"kind": kind, "name": name, "period": "month", "max_cost": 5} | fields, by
        )

    async def chat(self, key, **fields):
        return (await self.running.chat(key["key"], **fields)).status_code

    async def settled(self):
        await self.running.gateway.recorder.flush()
