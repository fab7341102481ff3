"""Reservations, shares, limits, budgets and restarts under skewed load, as engines and clients see them."""

import asyncio
import json
import random
import time
from collections import Counter
from contextlib import AsyncExitStack
from typing import NamedTuple

from benchmarks.speed.processes import Failed
from benchmarks.together.site import Site
from benchmarks.together.witness import Engine, Notes, chat, clients, fetch
from tests.faults.site import MASTER_KEY

RESERVED = {"A": 208, "B": 48}
SKEW = (7, 2, 1)
RPM, MAX_INFLIGHT, RECLAIM_AFTER = 300, 4, 0.5
BURSTS = 9
BUDGETS, BUDGET_TOKENS = 10, 200
_CONFIGURATION = """
org "A" {
  share = 0.8125
  team "a" {}
}
org "B" {
  share = 0.1875
  team "b" {}
}
pool "m" { capacity = 256 }
pool "side" { capacity = 64 }
"""
_MODEL = """
model "%s" {
  upstream_model = "m"
  key_file = "key"
  cost { output_per_mtok = 1000 }
  %s
}
"""


class Figure(NamedTuple):
    name: str
    shown: str
    target: str = ""
    met: bool = True


async def measure(gateways, shared, balancers, bursts=None):
    """With a number of `bursts`, nothing but those is measured."""
    notes = Notes()
    async with AsyncExitStack() as stack:
        engines = [Engine(notes) for _ in range(5)]  # the last is the side pool's
        for engine in engines:
            await engine.start()
            stack.push_async_callback(engine.close)
        blocks = [f'upstream "u{n}" {{ base_url = "{each.url}" }}' for n, each in enumerate(engines)]
        models = _MODEL % ("m", "\n".join(blocks[:-1])) + _MODEL % ("side", blocks[-1])
        site = stack.enter_context(Site(gateways, shared, _CONFIGURATION + models))
        site.prepare()
        await asyncio.to_thread(site.start)
        run = _Run(site, notes)
        await run.make_keys()
        return await (run.bursts(bursts) if bursts else run.figures(balancers))


class _Run:
    def __init__(self, site, notes):
        self.site, self.notes, self.chance = site, notes, random.Random(1)

    def port(self, *, reverse=False):
        ports = self.site.ports[::-1] if reverse else self.site.ports
        return self.chance.choices(ports, SKEW[: len(ports)])[0]

    async def admin(self, method, path, document=None):
        answer = await fetch(self.site.ports[0], method, "/admin" + path, MASTER_KEY, document)
        if not 200 <= answer.status < 300:
            raise Failed(f"{path} answered {answer.status}: {answer.body[:200]}")
        return json.loads(answer.body or "null")

    async def key(self, team, **limits):
        return await self.admin("POST", "/keys", {"team": team, **limits})

    async def make_keys(self):
        self.keys = {org: (await self.key(org.lower()))["key"] for org in RESERVED}

    async def figures(self, balancers):
        of_keys = asyncio.create_task(self.key_limits())
        figures = [await self.shares(), *await self.bursts(BURSTS)]
        over = max(self.notes.peak_within_share[org] - seats for org, seats in RESERVED.items())
        peaks = " and ".join(str(self.notes.peak_within_share[org]) for org in RESERVED)
        figures.insert(
            0, Figure("Most within-share seats at once, of A and B", peaks, "208 and 48", over <= 0)
        )
        figures += [*await of_keys, await self.budgets(), await self.revocations()]
        return figures + [await self.rolling_restart(name) for name in balancers]

    async def shares(self):
        """Both saturate. Most of A's requests go to the first gateway, and most of B's to the last."""
        tokens = Counter()

        async def ask(org):
            count = self.chance.randint(100, 300)
            if (await chat(self.port(reverse=org == "B"), self.keys[org], org, count)).good:
                tokens[org] += count

        async with clients(400, lambda: ask("A")), clients(400, lambda: ask("B")):
            await asyncio.sleep(20)
            tokens.clear()
            await asyncio.sleep(60)
            off = abs(100 * tokens["B"] / tokens.total() - 18.75)
        return Figure("GPU-hours off the shares", f"{off:.1f} points", "2", off <= 2)

    async def bursts(self, count):
        """A fills every slot with long work, and B asks one gateway after another for all its seats.

        Some of that work ends meanwhile, and some bursts come just as the last one's slots are lent again.
        """
        waits = []

        def flood():
            return chat(self.port(), self.keys["A"], "A", self.chance.randint(400, 3000))

        async with clients(400, flood):
            await asyncio.sleep(6)
            self.notes.closed.clear()
            for port in (self.site.ports * count)[:count]:
                burst = [chat(port, self.keys["B"], "B", 80, stream=True) for _ in range(RESERVED["B"])]
                done, late = await asyncio.wait(map(asyncio.ensure_future, burst), timeout=12)
                waits += [each.result().first_byte_after if each.result().good else 12 for each in done]
                waits += [12 for each in late if each.cancel()]
                await asyncio.sleep(self.chance.uniform(0.8, 2))
            closed = self.notes.closed["A"]
        longest, most = max(waits), RECLAIM_AFTER + 1
        shown = f"{longest:.2f} s" if longest < 12 else "over 10 s"
        return [
            Figure("Owners that waited over 1 s", str(sum(wait > 1 for wait in waits))),
            Figure(f"Owners that waited over {most} s", str(sum(wait > most for wait in waits))),
            Figure("Longest wait of an owner at one gateway", shown, f"{most} s", longest <= most),
            Figure(f"Borrowers closed for those {len(waits)} owners", str(closed)),
        ]

    async def key_limits(self):
        """For two minutes, since a rate settles at the first turn of a minute."""
        often, many = await self.key("a", rpm=RPM), await self.key("b", max_inflight=MAX_INFLIGHT)

        async def ask(key, label, tokens):
            if not (await chat(self.port(), key["key"], label, tokens, model="side")).good:
                await asyncio.sleep(self.chance.uniform(0, 0.2))

        async with clients(6, lambda: ask(often, "rpm", 1)), clients(12, lambda: ask(many, "inflight", 8)):
            await asyncio.sleep(122)
        since = time.monotonic() - 60
        rate, peak = sum(at >= since for at in self.notes.arrivals["rpm"]), self.notes.peak["inflight"]
        return [
            Figure("Most of one key's requests at once", str(peak), str(MAX_INFLIGHT), peak == MAX_INFLIGHT),
            Figure("One key's requests in a minute", str(rate), f"{RPM} ± 5 %", abs(rate / RPM - 1) <= 0.05),
        ]

    async def budgets(self):
        """Twelve clients spend each of them to the end."""
        worst = 0.0
        for _ in range(BUDGETS):
            key, spent = await self.key("a"), []
            budget = {"kind": "key", "name": key["id"], "period": "month", "max_cost": BUDGET_TOKENS / 1000}
            await self.admin("PUT", "/budgets", budget)
            await asyncio.sleep(1)

            async def spend(key=key, spent=spent):
                while (await chat(self.port(), key["key"], "spends", 9, model="side")).good:
                    spent.append(9)
                    if sum(spent) > 5 * BUDGET_TOKENS:  # a gateway that has yet to read of the budget
                        return

            await asyncio.gather(*(spend() for _ in range(12)))
            if sum(spent) < BUDGET_TOKENS:
                raise Failed(f"a budget of {BUDGET_TOKENS} tokens was refused at {sum(spent)}")
            worst = max(worst, (sum(spent) - BUDGET_TOKENS) / 9)
        return Figure(f"Worst overshoot of {BUDGETS} budgets, in requests", f"{worst:.1f}", "1", worst <= 1)

    async def revocations(self):
        async def accepted(key):
            answers = [await fetch(port, "GET", "/v1/models", key["key"]) for port in self.site.ports]
            return any(answer.status == 200 for answer in answers)

        longest = 0.0
        for _ in range(20):
            await accepted(key := await self.key("a"))
            began = time.monotonic()
            await self.admin("DELETE", f"/keys/{key['id']}")
            while await accepted(key) and time.monotonic() < began + 2:  # noqa: ASYNC110
                await asyncio.sleep(0.005)
            if (longest := max(longest, time.monotonic() - began)) >= 2:
                break
        shown = f"{longest * 1000:.0f} ms" if longest < 2 else "over 2 s"
        return Figure("Longest of 20 revocations, until all refuse", shown, "1 s", longest <= 1)

    async def rolling_restart(self, balancer):
        """With a queue, streams, and some bodies too large for HAProxy to send again. It is told nothing."""
        keys, outcomes = [(await self.key("ab"[n % 2]))["key"] for n in range(24)], Counter()

        async def ask(port):
            chance = self.chance
            options = {"stream": chance.random() < 0.1, "words": chance.choice([0, 0, 0, 4000])}
            answer = await chat(port, chance.choice(keys), "rolls", chance.randint(60, 180), **options)
            outcomes["good" if answer.good else f"status {answer.status}"] += 1

        with self.site.balancer(balancer) as port:
            async with clients(320, lambda: ask(port)):
                for each in self.site.ports:
                    await asyncio.sleep(3)
                    if status := await asyncio.to_thread(self.site.restart, each):
                        outcomes[f"exit status {status}"] += 1
                await asyncio.sleep(3)
        total, good = outcomes.total(), outcomes.pop("good", 0)
        shown = f"{total - good} of {total}" + (f" {dict(outcomes)}" if outcomes else "")
        return Figure(
            f"Requests failed by a rolling restart behind {balancer}", shown, "0", good == total > 0
        )
