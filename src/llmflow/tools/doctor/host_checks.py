"""Checks what the gateway needs of its machine: open files, private secret files, and addresses."""

import os
import resource
import stat
from collections.abc import Collection, Iterator

from llmflow.config.network import is_loopback
from llmflow.config.registered import configured_seats
from llmflow.config.settings import Settings
from llmflow.http.listeners import RESERVED_DESCRIPTORS
from llmflow.http.server import bind
from llmflow.tools.doctor.findings import Finding, Subject

CLIENTS_PER_SEAT = 4  # clients that run, borrow, wait, or keep an idle connection

_MACHINE = Subject("this machine")


def check_host(settings: Settings, secret_files: Collection[str]) -> Iterator[Finding]:
    """Check the limit on open files, the modes of the secret files, and plain HTTP on a network."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # `serve` raises its own limit to this
    one_job_each = sum(
        each.registration.engine_capacity for each in settings.models.values() if each.registration
    )
    yield check_open_files(
        hard, sum(configured_seats(settings, pool) for pool in settings.pools) + one_job_each
    )
    yield _check_secret_modes(secret_files)
    addresses = [settings.listen, *filter(None, [settings.admin_listen])]
    exposed = [str(address) for address in addresses if not is_loopback(address.host)]
    if exposed and settings.tls is None and not settings.trusted_proxies:
        remedy = "add a tls block, or name the proxy that ends TLS in trusted_proxies"
        yield _MACHINE.warn("tls", f"keys and prompts reach {' and '.join(exposed)} unencrypted", remedy)


async def check_addresses(settings: Settings) -> list[Finding]:
    """Try to bind each listener's host. Any free port is used, since a gateway may hold the real port."""
    findings = []
    for name, address in ("listen", settings.listen), ("admin_listen", settings.admin_listen):
        if address is None:
            continue
        try:
            (await bind(address.host, 0)).close()
        except (OSError, UnicodeError):
            remedy = f'set {name} to one of its addresses, or to ":{address.port}" for all of them'
            findings.append(_MACHINE.fail(name, f"{address.host} is not an address of this machine", remedy))
    return findings


def check_open_files(limit: int, seats: int) -> Finding:
    """Judge whether a limit on open files allows enough clients for this many seats."""
    if limit == resource.RLIM_INFINITY:
        return _MACHINE.ok("descriptors", "open files are not limited")
    clients = max(0, limit - RESERVED_DESCRIPTORS) // 2  # each client also takes a connection to an engine
    detail = f"the limit of {limit} open files allows {clients} clients at once, for {seats} seats"
    if clients >= CLIENTS_PER_SEAT * seats:
        return _MACHINE.ok("descriptors", detail)
    wanted = 2 * CLIENTS_PER_SEAT * seats + RESERVED_DESCRIPTORS
    remedy = f"raise the hard limit to {wanted} or more: LimitNOFILE under systemd, or `ulimit -Hn`"
    return (_MACHINE.fail if clients < seats else _MACHINE.warn)("descriptors", detail, remedy)


def _check_secret_modes(paths: Collection[str]) -> Finding:
    if open_to_all := [path for path in paths if os.stat(path).st_mode & stat.S_IRWXO]:  # noqa: PTH116
        listed = " ".join(open_to_all)
        return _MACHINE.warn(
            "secrets", f"the mode of {listed} lets every user access it", f"chmod o= {listed}"
        )
    return _MACHINE.ok("secrets", "the secret files are closed to other users")
