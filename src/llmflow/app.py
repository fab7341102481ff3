"""Builds the gateway's parts from its settings, starts them and stops them."""

import asyncio
import logging
import os
from functools import partial
from typing import Self

from llmflow.accounting.alerts import Alerts
from llmflow.accounting.budgets import Budgets
from llmflow.accounting.channels import channels_of
from llmflow.accounting.lending_log import LendingLog
from llmflow.accounting.recorder import Recorder
from llmflow.accounting.weights import Weights
from llmflow.admin.api import admin_handler
from llmflow.admin.metrics import Metrics
from llmflow.admin.service import Admin
from llmflow.admin.transactions import Site
from llmflow.clock import Clock
from llmflow.config.settings import Address, Settings
from llmflow.dialects.isolation import Isolation
from llmflow.dialects.openai import DIALECTS
from llmflow.errors import OperatorError
from llmflow.http.exchange import TEXT, Exchange
from llmflow.http.router import Router
from llmflow.http.server import Handler, Server, ServerLimits
from llmflow.proxy.admission import Admission
from llmflow.proxy.authentication import Authenticator
from llmflow.proxy.delivery import Courier
from llmflow.proxy.meters import Meters
from llmflow.proxy.own_usage import OwnUsage
from llmflow.proxy.proxy import Proxy
from llmflow.proxy.ticket import carry_out
from llmflow.scheduling.scheduler import Scheduler
from llmflow.store.errors import StoreUnavailable
from llmflow.store.store import Store
from llmflow.upstreams import probes
from llmflow.upstreams.lookout import Lookout
from llmflow.upstreams.upstream import Fleet

log = logging.getLogger(__name__)

FLUSH_SECONDS = 10.0  # what accounting gets at shutdown, after `shutdown_grace`


def new_request_id() -> bytes:
    return b"llmf-" + os.urandom(12).hex().encode()


class Gateway:
    """All of one gateway's state. Several can run in one process."""

    def __init__(self, settings: Settings, store: Store, clock: Clock) -> None:
        self.settings = settings
        self.store = store
        self.clock = clock
        self.meters = Meters()
        self.scheduler = Scheduler(settings, clock.monotonic())
        self.fleet = Fleet(self.scheduler.engines, clock)
        self.recorder = Recorder(store, settings, clock)
        self.alerts = Alerts(store, channels_of(settings.alerts), clock)
        self.budgets = Budgets(store, self.recorder, self.alerts, settings, clock)
        self.lending = LendingLog(self.scheduler.lending, store, clock)
        self.weights = Weights(self.scheduler.weights, store, settings.budget_refresh, clock)
        self.admission = Admission(self.scheduler, self.budgets, self.recorder, self.meters, clock)
        self.authenticator = Authenticator(settings, store, self.meters, clock)
        self.server = Server(self._router(), _server_limits(settings), clock, new_request_id)
        self._background: list[asyncio.Task[None]] = []

    @classmethod
    async def start(cls, settings: Settings, clock: Clock) -> Self:
        """Returns once it is listening. Raises `OperatorError`."""
        store = await Store.open(settings.store, clock, settings.half_life)
        try:
            gateway = cls(settings, store, clock)
            await gateway._restore()
            await gateway._listen()
        except BaseException:
            await store.close()
            raise
        jobs = [gateway.recorder.run(), gateway.budgets.run(), gateway.alerts.run()]
        jobs += [gateway.lending.run(), gateway.weights.run()]
        for upstream in gateway.fleet.upstreams.values():
            jobs.append(probes.watch(upstream, settings.health, gateway.admission.review, clock))
            jobs.append(Lookout(upstream, gateway.scheduler, carry_out, clock).run())
        gateway._background = [asyncio.create_task(job) for job in jobs]
        return gateway

    @property
    def address(self) -> Address:
        return Address(self.settings.listen.host, self.server.port)

    async def stop(self, grace: float) -> bool:
        """Drain, then store every record. False if a request had to be cut or a record is left unstored."""
        drained = await self.server.close(grace)
        for task in self._background:
            task.cancel()
        await asyncio.wait(self._background)
        self.fleet.close()
        try:
            async with self.clock.timeout(FLUSH_SECONDS):
                await self.recorder.flush()
                await self.lending.flush()
        except TimeoutError:
            log.error("records could not be stored", extra={"records": self.recorder.queue_length})
        self.lending.close()
        await self.store.close()
        return drained and not self.recorder.queue_length

    async def _restore(self) -> None:
        try:
            await self.store.tenancy.declare(self.settings.orgs.values())
            history = await self.store.records.past_usage()
            await self.budgets.refresh()
            await self.weights.refresh()
        except StoreUnavailable as error:
            raise OperatorError(f"the store cannot be used: {error}") from None
        self.scheduler.restore(history, self.clock.time(), self.clock.monotonic())

    async def _listen(self) -> None:
        listen = self.settings.listen
        try:
            await self.server.start(listen.host, listen.port)
        except (OSError, UnicodeError) as error:
            raise OperatorError(f"cannot listen on {listen}: {error}") from None

    def _router(self) -> Router:
        settings, clock = self.settings, self.clock
        proxy = Proxy(
            settings=settings,
            authenticator=self.authenticator,
            isolation=Isolation(settings.cache_isolation, settings.cache_salt_key or settings.master_key),
            courier=Courier(
                settings=settings,
                admission=self.admission,
                fleet=self.fleet,
                meters=self.meters,
                now=clock.monotonic,
            ),
            clock=clock,
        )
        metrics = Metrics(
            settings=settings,
            meters=self.meters,
            scheduler=self.scheduler,
            fleet=self.fleet,
            recorder=self.recorder,
            alerts=self.alerts,
            clock=clock,
        )
        routes: dict[str, tuple[str, Handler]] = {
            **{dialect.path: ("POST", partial(proxy.infer, dialect)) for dialect in DIALECTS},
            "/v1/models": ("GET", proxy.list_models),
            "/v1/me/usage": (
                "GET",
                OwnUsage(self.authenticator, self.budgets.ledger, self.store, clock).serve,
            ),
            "/healthz": ("GET", self._healthz),
            "/metrics": ("GET", metrics.serve),
        }
        admin = Admin(
            site=Site.of(settings),
            store=self.store,
            key_cache=self.authenticator.cache,
            budgets=self.budgets,
            weights=self.weights,
            scheduler=self.scheduler,
            clock=clock,
        )
        return Router(routes, {"/admin/": admin_handler(admin, self.authenticator)})

    async def _healthz(self, exchange: Exchange) -> None:
        if self.admission.open:
            exchange.respond(200, TEXT, b"ok\n")
        else:
            exchange.respond(503, TEXT + b"Retry-After: 1\r\n", b"accounting store unreachable\n")


def _server_limits(settings: Settings) -> ServerLimits:
    limits = settings.limits
    return ServerLimits(
        max_header_bytes=limits.max_header_bytes,
        read_header_timeout=limits.read_header_timeout,
        read_timeout=limits.read_timeout,
        write_timeout=limits.write_timeout,
        idle_timeout=limits.idle_timeout,
    )
