"""Runs all of `doctor`'s checks, in the order in which they are printed."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator

from llmflow.clock import Clock
from llmflow.config.files import FileKind, FileReader
from llmflow.config.load import ConfigError, load_settings
from llmflow.config.settings import Settings
from llmflow.errors import OperatorError
from llmflow.http.tls import server_context
from llmflow.tasks import task_scope
from llmflow.tools.doctor import (
    certificate_checks,
    engine_checks,
    host_checks,
    service_checks,
    start_checks,
    storage_checks,
)
from llmflow.tools.doctor.findings import Finding, Subject
from llmflow.tools.registered_engines import with_registered_engines

ENGINES_AT_ONCE = 8  # a probe reads 67 KB of metrics twenty times a second


async def examine(
    config: str, read_file: FileReader, clock: Clock, *, probe_seconds: float, test_alert: bool
) -> AsyncIterator[Finding]:
    """Yield each finding as soon as it is known. An invalid configuration ends the checks."""
    subject, secret_files = Subject("configuration"), set()

    def read(path: str, kind: FileKind) -> bytes:
        if kind is FileKind.SECRET:
            secret_files.add(path)
        return read_file(path, kind)

    try:
        loaded = load_settings(config, read)
        server_context(loaded.settings.tls)
    except OperatorError as errors:
        for error in errors.diagnostics if isinstance(errors, ConfigError) else [errors]:
            yield subject.fail(
                "configuration", str(error), "fix this first: nothing else is checked until then"
            )
        return
    settings = loaded.settings
    yield subject.ok("configuration", f"{config} and the files that it names are valid")
    for warning in loaded.warnings:
        yield subject.warn("configuration", str(warning), "see docs/reference/configuration.md")
    for checks in (
        host_checks.check_host(settings, sorted(secret_files)),
        await host_checks.check_addresses(settings),
        certificate_checks.check_certificates(settings, clock.time()),
        storage_checks.check_store(settings.store),
        storage_checks.check_journal(settings),
        start_checks.check_start(settings),
        storage_checks.check_access_log(settings.access_log),
        storage_checks.check_batch_folder(settings),
        await service_checks.check_valkey(settings.replicas, clock),
        await service_checks.check_providers(settings.sso, clock),
    ):
        for finding in checks:
            yield finding
    settings = with_registered_engines(settings)
    for finding in engine_checks.check_registration(settings):
        yield finding
    async for finding in examine_engines(settings, probe_seconds, clock):
        yield finding
    if test_alert:
        for finding in await service_checks.send_test_alert(settings.alerts, clock):
            yield finding


async def examine_engines(settings: Settings, probe_seconds: float, clock: Clock) -> AsyncIterator[Finding]:
    """Check several engines at a time, and yield their findings in the configuration's order."""
    at_once = asyncio.Semaphore(ENGINES_AT_ONCE)
    # One URL may be configured with two keys, and two probes at once would disturb each other.
    locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def check(target: engine_checks.EngineToCheck) -> list[Finding]:
        async with locks[target.engine.upstream.base_url], at_once:
            return await engine_checks.check_engine(target, settings, probe_seconds, clock)

    async with task_scope(map(check, engine_checks.find_targets(settings))) as tasks:
        for task in tasks:
            for finding in await task:
                yield finding
