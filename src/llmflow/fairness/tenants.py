"""Whom the gateway is working for, and a queue in which they take turns."""

from collections import OrderedDict
from collections.abc import Hashable
from contextvars import ContextVar
from typing import Generic, Protocol, TypeVar

T = TypeVar("T", bound=Hashable)

Tenant = tuple[str, str]  # a group, and a member of that group

# The groups that are not organisations. No organisation's name has brackets.
ANONYMOUS = "(anonymous)"
ADMINISTRATORS = "(administrators)"
GATEWAY: Tenant = ("(gateway)", "")  # for background work


class Chargeable(Protocol):
    """What a request's task needs of its connection's `Account`."""

    tenant: Tenant

    def charge_to(self, tenant: Tenant) -> None: ...


# The server sets this in each request's task, so that no call to the store has to name its tenant.
task_account: ContextVar[Chargeable | None] = ContextVar("task_account", default=None)


def current_tenant() -> Tenant:
    account = task_account.get()
    return GATEWAY if account is None else account.tenant


def work_for_administrator(name: str) -> None:
    """Charge the calling task's request, from now on, to this user of the admin API or the console."""
    if (account := task_account.get()) is not None:
        account.charge_to((ADMINISTRATORS, name))


class RoundRobin(Generic[T]):
    """A queue with a line for each member. The lines take turns, and each is served in its order."""

    def __init__(self) -> None:
        self.length = 0
        self._lines: OrderedDict[str, OrderedDict[T, None]] = OrderedDict()

    def add(self, member: str, item: T) -> None:
        line = self._lines[member] = self._lines.get(member) or OrderedDict()
        self.length += item not in line
        line[item] = None

    def remove(self, member: str, item: T) -> None:
        line = self._lines[member]
        del line[item]
        self.length -= 1
        if not line:
            del self._lines[member]

    def pop(self) -> T:
        member, line = self._lines.popitem(False)
        item, _ = line.popitem(False)
        self.length -= 1
        if line:
            self._lines[member] = line
        return item

    def last_of_longest(self) -> T:
        """Return the newest item of the member that has the most."""
        longest: OrderedDict[T, None] = max(reversed(self._lines.values()), key=len)
        return next(reversed(longest))
