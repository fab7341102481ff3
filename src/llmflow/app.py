"""Builds the gateway's parts from its settings, starts them, gives them new settings and stops them."""

import asyncio
import logging
import ssl
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Self

from llmflow.admin.api import admin_handler
from llmflow.admin.console.app import Console
from llmflow.admin.metrics import Metrics
from llmflow.admin.reloader import Reloader
from llmflow.admin.service import Admin
from llmflow.apis.registry import error_body
from llmflow.clock import Clock
from llmflow.config.memory import MemoryPlan
from llmflow.config.settings import Address, Settings
from llmflow.errors import ApiError, OperatorError
from llmflow.fairness.accounts import Accounts
from llmflow.gateway.access_log import AccessLog, LineFile
from llmflow.gateway.accounting.alerts import Alerts
from llmflow.gateway.accounting.budgets import Budgets
from llmflow.gateway.accounting.housekeeping import Housekeeping
from llmflow.gateway.accounting.journal import Journal, open_journal
from llmflow.gateway.accounting.lending_log import LendingLog
from llmflow.gateway.accounting.recorder import Recorder, RecordListener
from llmflow.gateway.accounting.recovery import Recovery
from llmflow.gateway.accounting.store_copies import Drains, Weights
from llmflow.gateway.admission import Admission
from llmflow.gateway.auth import Authenticator
from llmflow.gateway.availability import Availability
from llmflow.gateway.batch.service import Batches
from llmflow.gateway.certificates import Certificates
from llmflow.gateway.config import GatewayConfig, LiveConfig
from llmflow.gateway.counters import Counters
from llmflow.gateway.engines.monitor import EngineMonitor
from llmflow.gateway.engines.upstream import Upstreams
from llmflow.gateway.guarantee import Guarantee
from llmflow.gateway.lookup import RequestLookup
from llmflow.gateway.other_gateways import OtherGateways
from llmflow.gateway.own_usage import OwnUsage
from llmflow.gateway.parser import Parser
from llmflow.gateway.profiles import Profiles
from llmflow.gateway.registration import routes as registration
from llmflow.gateway.registration.registry import Registry
from llmflow.gateway.replicas.messages import Changed
from llmflow.gateway.request import Services, carry_out
from llmflow.gateway.request_ids import request_ids
from llmflow.gateway.routes import client_api
from llmflow.gateway.running_requests import RunningRequests
from llmflow.http.connection import ServerLimits
from llmflow.http.exchange import TEXT, Exchange, Handler
from llmflow.http.listeners import Listeners
from llmflow.http.router import Router, not_found
from llmflow.http.server import Server
from llmflow.http.tls import server_context
from llmflow.scheduler.scheduler import Scheduler
from llmflow.store import instances
from llmflow.store.store import Store
from llmflow.supervisor import Supervisor

if TYPE_CHECKING:
    from llmflow.gateway.replicas.replica import Replica

log = logging.getLogger(__name__)

FLUSH_SECONDS = 10.0  # for storing the last records at shutdown, after `shutdown_grace`


class Gateway:
    """All of one gateway's state. Several gateways can run in one process."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        journal: Journal | None,
        clock: Clock,
        on_record: RecordListener | None = None,
    ) -> None:
        self.store, self.clock = store, clock
        self.stopping = False
        self.settings = settings  # the file's; those in `_config` also have the engines that have registered
        self._config = LiveConfig(settings)
        current = self._config.settings
        self.supervisor = Supervisor(clock)
        self.counters = Counters()
        self._new_request_id = request_ids(clock).__next__

        # The data plane
        self.recorder = Recorder(store, current, clock, journal, on_record)
        self.alerts = Alerts(store, current, clock)
        self.budgets = Budgets(store, self.recorder, self.alerts, current, clock)
        self.authenticator = Authenticator(current, store, self.counters, clock)
        self.scheduler = Scheduler(settings, clock.monotonic())
        self.upstreams = Upstreams(self.scheduler.engines_by_model, settings.models.values(), clock)
        self.admission = Admission(self.scheduler, self.upstreams, self.budgets, self.recorder, self.counters)
        self.registry = Registry(
            store,
            current,
            clock,
            self.supervisor,
            self._follow_leases,
            self._announce_leases,
            lambda: self.drains.reload(),
        )
        self.availability = Availability(store, current, clock, self.scheduler, self.registry)
        self.replica = self._new_replica() if settings.replicas else None
        self.services = Services(
            config=self._config,
            authenticator=self.authenticator,
            profiles=Profiles(self._config, self.scheduler, self.admission.key_uses),
            accounts=Accounts(clock.monotonic),
            parser=Parser(clock),
            admission=self.admission,
            scheduler=self.scheduler,
            upstreams=self.upstreams,
            availability=self.availability,
            recorder=self.recorder,
            ledger=self.budgets.ledger,
            counters=self.counters,
            coordinator=self.replica.coordinator if self.replica else None,
            clock=clock,
        )
        self.running = self.services.running
        self._requests = RunningRequests(self.services)
        self._monitor = EngineMonitor(
            self.upstreams,
            self.scheduler,
            carry_out,
            self.services.review_engines,
            self._requests.follow_reload,
            self.supervisor,
            clock,
        )
        self.guarantee = Guarantee(current, self.upstreams, clock)
        self.weights = Weights(store, current, clock, self.scheduler.set_weights)
        status = self.replica.status if self.replica else None
        self.drains = Drains(
            store, current, clock, self._requests.drain, lambda: not status or status.all_agree
        )
        self.other_gateways = OtherGateways(store, status, clock)
        self._certificates = Certificates(current, self.upstreams, clock)
        self.lending = LendingLog(self.scheduler.lending, store, clock)
        self.lookup = RequestLookup(self.services, store)
        self._own_usage = OwnUsage(self.authenticator, self.budgets.ledger, self.lookup, store, clock)
        self.batches = Batches(self.services, store, settings.batch) if settings.batch else None
        self.housekeeping = Housekeeping(store, self.recorder, settings.store.retention, clock)
        self.access_log = AccessLog(LineFile(settings.access_log), clock) if settings.access_log else None
        self._recovery = Recovery(
            settings=current,
            store=store,
            recorder=self.recorder,
            budgets=self.budgets,
            weights=self.weights,
            drains=self.drains,
            registry=self.registry,
            availability=self.availability,
            scheduler=self.scheduler,
            clock=clock,
        )

        # The control plane
        self.reloader = Reloader(self, store, clock)
        self._admin = Admin(
            settings=current,
            store=store,
            key_cache=self.authenticator.cache,
            budgets=self.budgets,
            weights=self.weights,
            drains=self.drains,
            registry=self.registry,
            availability=self.availability,
            scheduler=self.scheduler,
            guarantee=self.guarantee,
            recorder=self.recorder,
            lookup=self.lookup,
            batches=self.batches,
            reloader=self.reloader,
            clock=clock,
            new_request_id=self._new_request_id,
            announce=self.replica.announce if self.replica else None,
        )
        self._admin_api = admin_handler(self._admin, self.authenticator)
        self.console = Console(self._admin, self.services, current)
        self._listeners = Listeners(settings, self._new_server)
        self.server = self._listeners.client
        self._metrics = Metrics(
            accounts=self.server.accounts,
            settings=current,
            counters=self.counters,
            scheduler=self.scheduler,
            upstreams=self.upstreams,
            availability=self.availability,
            guarantee=self.guarantee,
            recorder=self.recorder,
            alerts=self.alerts,
            access_log=self.access_log,
            batches=self.batches,
            reloader=self.reloader,
            supervisor=self.supervisor,
            clock=clock,
            certificates=self._certificates,
            other_gateways=self.other_gateways,
            replica=status,
        )
        self._configure_listeners(server_context(settings.tls))
        store.report_process.max_memory = MemoryPlan.of(settings.limits).report_bytes

    @classmethod
    async def start(cls, settings: Settings, clock: Clock, on_record: RecordListener | None = None) -> Self:
        """Return a gateway that is listening, even if the database is unreachable. Raises `OperatorError`.

        `on_record` is called with each request's usage record, before the record is journaled.
        """
        instance_id = instances.new_instance_id(replica=settings.replicas is not None)
        store, journal, gateway = await Store.open_unprepared(settings.store, clock, instance_id), None, None
        try:
            journal = await asyncio.to_thread(open_journal, settings, clock)
            gateway = cls(settings, store, journal, clock, on_record)
            if gateway.access_log:
                await gateway.access_log.file.check()
            if gateway.batches:
                await gateway.batches.open()
            await gateway._recovery.attempt()
            await instances.warn_of_uncoordinated(store)
            if gateway.replica:
                await gateway.replica.start(gateway._admin.apply_change)
            await gateway._listeners.start()
        except BaseException:
            if gateway and gateway.replica:
                await gateway.replica.leave()
            if gateway:
                await gateway.supervisor.stop()
            if journal is not None:
                journal.close()
            await store.close()
            raise
        gateway._start_background_tasks()
        return gateway

    @property
    def address(self) -> Address:
        return self._listeners.address(self._listeners.client)

    @property
    def admin_address(self) -> Address:
        return self._listeners.address(self._listeners.admin)

    def configure(self, settings: Settings, tls: ssl.SSLContext | None) -> None:
        """Put new settings into force. This never waits, so no request sees half of a reload.

        Parts read a setting when they need it, so the assignment is all that a new setting requires. The
        calls after it are for state that lasts: seats, connections, tasks and the metrics' series.
        """
        before, self.settings = self.settings, settings
        self._follow_leases()
        self.registry.configure()
        self.availability.recompute()
        self._configure_listeners(tls)
        self.store.report_process.max_memory = MemoryPlan.of(settings.limits).report_bytes
        self.weights.recompute()
        self.counters.keep_only({*before.models, *settings.models}, {*before.pools, *settings.pools})
        if settings.alerts != before.alerts:
            self.supervisor.start("alerts", self.alerts.run)

    def _follow_leases(self) -> None:
        """Put into force the file's settings together with the engines that have registered."""
        self._config.current = GatewayConfig.of(self.registry.added_to(self.settings))
        self.scheduler.awaited = {name for name in self.settings.models if self.registry.starting(name)}
        self._requests.follow_reload()
        self._monitor.configure(self._config.settings())

    def _announce_leases(self) -> None:
        if self.replica:
            self.replica.announce(Changed((), (), weights=False, drains=True))

    async def stop(self, grace: float) -> bool:
        """Drain, then store every record. Return False if a request was cut or a record is left unstored."""
        self.stopping = True
        self._requests.stop()
        drained, _ = await asyncio.gather(self._listeners.close(grace), self._stop_batches(grace))
        if self.replica:
            await self.replica.leave()
        await self.supervisor.stop()
        self.upstreams.close()
        if self.batches:
            await self.batches.folder.close()
        await self.services.parser.close()
        await self.recorder.sync()  # This comes first, because the wait for the store may be long.
        try:
            async with self.clock.timeout(FLUSH_SECONDS):
                await self.recorder.flush()
                await self.lending.flush()
        except TimeoutError:
            log.error("records could not be stored", extra={"records": self.recorder.queue_length})
        if self.access_log:
            await self.access_log.file.close()
        self.lending.close()
        await self.recorder.close()
        await self.store.close()
        return drained and not self.recorder.queue_length

    async def _stop_batches(self, grace: float) -> None:
        if self.batches:
            await self.batches.runner.stop(grace)

    def _start_background_tasks(self) -> None:
        if self.access_log:
            self.access_log.file.start()
        tasks: dict[str, Callable[[], Awaitable[None]]] = {
            "records": self.recorder.run,
            "writer": self.recorder.writer.run,
            "budgets": self.budgets.run,
            "alerts": self.alerts.run,
            "lending": self.lending.run,
            "weights": self.weights.run,
            "drains": self.drains.run,
            "maintenance": self.availability.run,
            "housekeeping": self.housekeeping.run,
            "guarantee": self.guarantee.log_changes,
            "certificates": self._certificates.warn_of_expiry,
            "other_gateways": self.other_gateways.run,
            "history": self.reloader.complete_history,
            "recovery": self._recovery.run,
            "journal_sync": self.recorder.keep_synced,
            "checkpoints": partial(self.recorder.keep_checkpoints, self._requests.owed),
            "prompt_digests": self._requests.digest_prompts,
        }
        if self.batches:
            tasks |= {"batches": self.batches.runner.run, "batch_files": self.batches.runner.keep_swept}
        for name, run in tasks.items():
            self.supervisor.start(name, run)
        self._monitor.configure(self._config.settings())
        self.registry.configure()

    def _new_replica(self) -> "Replica":
        try:
            from llmflow.gateway.replicas.replica import Replica
        except ModuleNotFoundError as error:
            raise OperatorError(
                f'the replicas block needs {error.name}: install "llmflow-gateway[replicas]"'
            ) from None
        replica = Replica(
            self.settings,
            scheduler=self.scheduler,
            key_uses=self.admission.key_uses,
            budgets=self.budgets,
            carry_out=carry_out,
            store=self.store,
            recorder=self.recorder,
            key_cache=self.authenticator.cache,
            supervisor=self.supervisor,
            clock=self.clock,
        )
        self.admission.wrap_hold = replica.coordinator.share
        return replica

    def _new_server(self) -> Server:
        """`_configure_listeners` gives the server its handler and its limits."""
        server = Server(not_found, ServerLimits(), self.clock, self._new_request_id, self._error_body)
        server.accounts = self.services.accounts
        server.on_refusal = self.lookup.refusals.note
        server.on_end = self.access_log.write if self.access_log else None
        return server

    def _error_body(self, path: str, error: ApiError) -> bytes:
        return error_body(path, error, string_codes=self.settings.error_codes == "string")

    def _configure_listeners(self, tls: ssl.SSLContext | None) -> None:
        health: dict[str, tuple[str, Handler]] = {"/healthz": ("GET", self._healthz)}
        routes = health | {
            "/metrics": ("GET", self._metrics.serve),
            "/console": ("GET", self.console.handler),
        }
        engines = registration.RegistrationRoutes(
            self._config.settings, self.registry, self.authenticator, self.scheduler, self.clock
        )
        mounts: dict[str, Handler] = {
            "/admin/": self._admin_api,
            "/console/": self.console.handler,
            registration.PREFIX: engines,
        }
        clients, listeners = client_api(self.services, self._own_usage, self.batches), self._listeners
        if listeners.admin is listeners.client:
            listeners.client.handler = Router(routes, mounts, clients).route
        else:
            listeners.client.handler = Router(health, {}, clients).route
            listeners.admin.handler = Router(routes, mounts).route
        listeners.configure(self.settings, tls)

    async def _healthz(self, exchange: Exchange) -> None:
        if reason := self.admission.closed():
            exchange.respond(503, TEXT + b"Retry-After: 1\r\n", f"{reason}\n".encode())
        elif trouble := (
            self.recorder.trouble or (self.replica and self.replica.status.trouble) or self.supervisor.trouble
        ):
            exchange.respond(200, TEXT, f"degraded: {trouble}\n".encode())
        else:
            exchange.respond(200, TEXT, b"ok\n")
