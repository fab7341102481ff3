"""Watches the TLS certificates in use, so that an operator hears of an expiry before the clients do."""

import logging
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from llmflow.clock import Clock
from llmflow.config.settings import Settings
from llmflow.domain.budgets import DAY
from llmflow.domain.times import rfc3339
from llmflow.gateway.engines.upstream import Upstreams

log = logging.getLogger(__name__)

NOTICE_DAYS = 14  # automatic renewal should have happened by then
REVIEW_SECONDS = 60.0


@dataclass(frozen=True)
class Certificates:
    """The gateway's own certificate with its chain, and the one that each `https` engine last showed."""

    settings: Callable[[], Settings]
    upstreams: Upstreams
    clock: Clock

    def expiries(self) -> dict[str, float]:
        """Return when each certificate expires, under "gateway" or the engine's address."""
        chains = {
            upstream.origin.address: ssl.DER_cert_to_PEM_cert(upstream.client.certificate)
            for upstream in self.upstreams.all
            if upstream.client.certificate
        }
        if tls := self.settings().tls:
            chains["gateway"] = tls.cert_pem
        return {holder: expiry for holder, pem in chains.items() if (expiry := _first_expiry(pem))}

    async def warn_of_expiry(self) -> None:
        """Log each certificate that is about to expire, at once and then daily."""
        warned: set[tuple[str, float, float]] = set()
        while True:
            now, before, warned = self.clock.time(), warned, set()
            for holder, expiry in self.expiries().items():
                if expiry - now < NOTICE_DAYS * DAY:
                    warned.add(warning := (holder, expiry, now // DAY))
                    if warning not in before:
                        fields = {"holder": holder, "expires_at": rfc3339(expiry)}
                        log.warning("a TLS certificate needs renewing", extra=fields)
            await self.clock.sleep(REVIEW_SECONDS)


def _first_expiry(pem: str) -> float | None:
    from cryptography import x509  # The library takes 10 MB, which a gateway without TLS is spared.

    with suppress(ValueError, x509.InvalidVersion):  # OpenSSL still serves these, and `doctor` reports them.
        chain = x509.load_pem_x509_certificates(pem.encode())
        return min(each.not_valid_after_utc.timestamp() for each in chain)
    return None
