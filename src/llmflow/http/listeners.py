"""The gateway's servers: one for clients, and with `admin_listen` another for administration."""

import resource
import ssl
from collections.abc import Callable

from llmflow.config.memory import MemoryPlan
from llmflow.config.settings import Address, Settings
from llmflow.errors import OperatorError
from llmflow.http.connection import ServerLimits
from llmflow.http.forwarded import Proxies
from llmflow.http.server import Server

RESERVED_DESCRIPTORS = 96  # file descriptors that are kept for the journal, the store and the like
ADMIN_GRACE_SECONDS = 5.0


class Listeners:
    """The `client` and `admin` servers, which are the same server unless `admin_listen` is set.

    The servers that `new_server` makes must share their `accounts`.
    """

    def __init__(self, settings: Settings, new_server: Callable[[], Server]) -> None:
        self.client = new_server()
        self.admin = new_server() if settings.admin_listen else self.client
        self._addresses = {self.admin: settings.admin_listen or settings.listen, self.client: settings.listen}

    def address(self, server: Server) -> Address:
        """Return where a server listens, with the port that the system chose if 0 was configured."""
        return Address(self._addresses[server].host, server.port)

    def configure(self, settings: Settings, tls: ssl.SSLContext | None) -> None:
        """Apply the settings. An open connection keeps the certificate and limits that it began with."""
        limits = _limits(settings)
        proxies = Proxies(settings.trusted_proxies) if settings.trusted_proxies else None
        for server in self._addresses:
            server.limits, server.tls, server.proxies = limits, tls, proxies
        accounts, (descriptors, _) = self.client.accounts, resource.getrlimit(resource.RLIMIT_NOFILE)
        accounts.max_memory = MemoryPlan.of(settings.limits).request_bytes
        # Each client's connection may need a second descriptor, for the connection to its engine.
        accounts.max_connections = max(1, (descriptors - RESERVED_DESCRIPTORS) // 2)

    async def start(self) -> None:
        """Start listening on every address, or raise `OperatorError` and listen on none."""
        started: list[Server] = []
        for server, address in self._addresses.items():
            try:
                await server.start(address.host, address.port)
            except (OSError, UnicodeError) as error:
                for other in started:
                    await other.close()
                raise OperatorError(f"cannot listen on {address}: {error}") from None
            started.append(server)

    async def close(self, grace: float) -> bool:
        """Let answers finish for up to `grace` seconds, and return whether every client's answer did.

        The admin server closes last, so that an operator can watch the shutdown.
        """
        drained = await self.client.close(grace)
        if self.admin is not self.client:
            await self.admin.close(min(grace, ADMIN_GRACE_SECONDS))
        return drained


def _limits(settings: Settings) -> ServerLimits:
    limits = settings.limits
    return ServerLimits(
        max_header_bytes=limits.max_header_bytes,
        read_header_timeout=limits.read_header_timeout,
        read_timeout=limits.read_timeout,
        write_timeout=limits.write_timeout,
        idle_timeout=limits.idle_timeout,
    )
