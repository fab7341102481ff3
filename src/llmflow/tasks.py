"""Concurrent work in a command, which must leave no task behind however the command ends."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

T = TypeVar("T")


@asynccontextmanager
async def task_scope(coroutines: Iterable[Coroutine[Any, Any, T]]) -> AsyncIterator[list[asyncio.Task[T]]]:
    """Run the coroutines as tasks for the length of a block, and cancel those that are left at its end.

    An `asyncio.TaskGroup` would wait for its tasks instead, and wrap their errors in an exception group.
    """
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def unless_stopped(work: Coroutine[Any, Any, T], stop: asyncio.Event) -> T | None:
    """Return the result of `work`. If `stop` is set first, cancel the work and return None."""
    async with task_scope([work]) as (working,), task_scope([stop.wait()]) as (stopping,):
        await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
    return None if working.cancelled() else working.result()
