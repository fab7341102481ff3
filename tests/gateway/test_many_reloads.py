"""A hundred reloads under load lose no request, and leak nothing."""

import asyncio
import gc
import itertools
import random
from collections import Counter
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

from llmflow.clock import Clock
from llmflow.config.settings import HealthSettings, Pool
from llmflow.domain.cost import Prices
from llmflow.gateway.accounting import writer
from tests.gateway.reloading import reload
from tests.support.clock import until
from tests.support.gateway import model, settings
from tests.support.upstream import DONE, delta, hold, usage_event

CLIENTS = 16  # against room for at most 8
# Timers run on the real clock here, so a probe or an idle connection can add a few to any count. Each part of
# `configuration` changes at about every third reload or more often, so a leak adds 30 or more.
LEAK = 10


def configuration(number, urls):
    """Each differs from the last in engines, their key, shares, capacity, prices, pools and models."""
    chance = random.Random(number)
    engines = [f"{url}/{number // 3}" for url in chance.sample(urls, chance.choice([1, 2]))]  # ever new
    shared = {"key": f"key-{number // 2}", "max_inflight": chance.choice([2, 4])}
    prices = Prices(input=1000 * (number % 4), output=0, cached=0)
    pool = chance.choice("pq")
    site = settings(
        model(*engines, prices=prices, pool=pool, **shared),
        model(engines[0], name=f"passing-{number:03}", pool=pool, **shared),
        health=HealthSettings(interval=5 + number % 2),
    )
    share = Fraction(chance.randrange(5), 4)
    orgs = {"A": replace(site.orgs["A"], share=share), "B": replace(site.orgs["B"], share=1 - share)}
    return replace(site, orgs=orgs, pools={pool: Pool(name=pool, capacity=chance.choice([1, 2]))})


def descriptors():
    """Without the store's, whose threads open theirs when they are first needed."""
    return sum(".db" not in str(fd.readlink()) for fd in Path("/proc/self/fd").iterdir() if fd.is_symlink())


class Traffic:
    """The engines answer only when told, so every reload meets requests that run and requests that wait."""

    def __init__(self, gateway, upstreams, keys):
        self.gateway, self.upstreams, self.keys = gateway, upstreams, keys
        self.answers = []
        self.going = False

    async def client(self, number):
        while self.going:
            stream = number % 4 < 2
            answer = await self.gateway.chat(self.keys[number % 2], stream=stream)
            self.answers.append((answer.status_code, not stream or answer.content.endswith(DONE)))

    def answer(self, count):
        """Streams take two turns, so that reloads fall in their middle."""
        requests = [r for upstream in self.upstreams for r in upstream.requests if not r.answered]
        for request in requests[:count]:
            if not request.json.get("stream"):
                request.respond()
            elif getattr(request, "begun", False):
                request.end(delta("lo"), usage_event(), DONE)
            else:
                request.begun = True
                request.start(delta("Hel"))

    async def through(self, numbers):
        gateway, urls = self.gateway.gateway, [upstream.url for upstream in self.upstreams]
        self.going = True
        clients = asyncio.gather(*map(self.client, range(CLIENTS)))
        for number in numbers:
            await until(lambda: len(gateway.running) == CLIENTS)
            await reload(self.gateway, configuration(number, urls))
            standings = [s for pool in gateway.scheduler.every_pool.values() for s in pool.org_statuses(0)]
            assert sum(s.inflight + s.waiting for s in standings) == len(gateway.running)
            self.answer(6)
        self.going = False
        await until(lambda: self.answer(CLIENTS) or clients.done())
        await clients

    async def send_with_every_key(self):
        """A key's series and profile are made at its first request, so both counts must come after one."""
        streams = asyncio.gather(*(self.gateway.chat(key, stream=True) for key in self.keys))
        await until(lambda: self.answer(CLIENTS) or streams.done())
        self.answers += [(each.status_code, each.content.endswith(DONE)) for each in await streams]

    async def at_rest(self):
        """Count what the process holds, always after the same last configurations."""
        gateway, urls = self.gateway.gateway, [upstream.url for upstream in self.upstreams]
        for number in 500, 998, 999:
            await reload(self.gateway, configuration(number, urls))
        await until(lambda: not any(engine.retired for engine in gateway.scheduler.engines))
        await self.send_with_every_key()
        await self.gateway.assert_idle()
        series = sum("code" not in sample.labels for sample in await self.gateway.samples())
        await self.gateway.close_connections()
        await gateway.lending.flush()
        await gateway.recorder.flush()
        await until(lambda: gateway.recorder.writer.child_ready and not gateway.server.connections)
        for upstream in self.upstreams:
            upstream.requests.clear()
            upstream.probes.clear()
        gc.collect()
        kinds = (type(each) for each in gc.get_objects())
        objects = Counter(kind.__qualname__ for kind in kinds if str(kind.__module__).startswith("llmflow."))
        return objects + Counter(series=series, tasks=len(asyncio.all_tasks()), descriptors=descriptors())


async def test_a_hundred_reloads_under_load(start_gateway, upstreams, monkeypatch):
    monkeypatch.setattr(writer, "RECORDS_WITHOUT_CHILD", 0)  # so that both counts include the child's pipes
    gateway = await start_gateway(configuration(0, [upstream.url for upstream in upstreams]), Clock())
    for upstream in upstreams:
        upstream.answer = hold
    traffic = Traffic(gateway, upstreams, [await gateway.new_key(team) for team in "ab"])
    await traffic.through(range(1, 13))
    before = await traffic.at_rest()

    await traffic.through(range(13, 113))
    growth = await traffic.at_rest() - before

    assert {name: count for name, count in growth.items() if count >= LEAK} == {}
    assert set(traffic.answers) == {(200, True)}
    count = len(traffic.answers)
    assert count > 200
    assert len({record.request_id for record in gateway.records}) == len(gateway.records) == count
    assert gateway.gateway.recorder.written == await gateway.metric("requests_total") == count
    pools = gateway.gateway.scheduler.every_pool.values()
    reservations = [each for pool in pools for group in pool.groups for each in group.reservations.values()]
    teams = itertools.chain.from_iterable(each.account.teams.values() for each in reservations)
    assert {(each.held, each.within_share, each.not_running) for each in reservations} == {(0, 0, 0)}
    assert {team.held for team in teams} == {0}
