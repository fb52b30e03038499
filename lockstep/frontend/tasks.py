"""Runs copies of a coroutine side by side."""

import asyncio
from collections.abc import Callable, Coroutine


async def run_copies(work: Callable[[], Coroutine[None, None, None]], count: int) -> None:
    """The first error cancels the others. It is raised as it is, which a TaskGroup would not do."""
    tasks = [asyncio.create_task(work()) for _ in range(count)]
    try:
        await asyncio.gather(*tasks)
    finally:
        for each in tasks:
            each.cancel()
