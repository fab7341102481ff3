"""Health probes. Each upstream has its own loop, so a dead one delays no other's verdict."""

import asyncio
import logging
from urllib.parse import quote

from llmflow.clock import Clock
from llmflow.config.settings import HealthSettings
from llmflow.http.client import Origin, TransportError
from llmflow.upstreams.upstream import Upstream

log = logging.getLogger(__name__)


async def watch(upstream: Upstream, settings: HealthSettings, clock: Clock) -> None:
    was_well = True
    while True:
        problem = await _probe(upstream.origin, settings, clock)
        well = problem is None
        upstream.health.probed(well=well)
        if well and not was_well:
            log.info("upstream is healthy again", extra={"upstream": upstream.origin.address})
        elif was_well and not well:
            log.warning(
                "upstream is unhealthy", extra={"upstream": upstream.origin.address, "cause": problem}
            )
        was_well = well
        await clock.sleep(settings.interval)


async def _probe(origin: Origin, settings: HealthSettings, clock: Clock) -> str | None:
    """What is wrong, if anything. A new connection is used: an engine that is stopping refuses only those."""
    head = origin.head(b"GET", quote(settings.path, safe="/%:@!$&'()*+,;=").encode())
    try:
        async with clock.timeout(settings.timeout):
            connection = await origin.connect()
            try:
                answer = _Status()
                connection.send(head + b"Connection: close\r\n", b"", answer)
                status = await answer.status
            finally:
                connection.close()
    except TimeoutError:
        return f"no answer within {settings.timeout:g} s"
    except TransportError as error:
        return error.detail
    return None if status == 200 else f"status {status}"


class _Status:
    def __init__(self) -> None:
        self.status: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        if not self.status.done():
            self.status.set_result(status)

    def on_body(self, data: bytes) -> None:
        pass

    def on_end(self) -> None:
        pass

    def on_error(self, error: Exception) -> None:
        if not self.status.done():
            self.status.set_exception(error)
