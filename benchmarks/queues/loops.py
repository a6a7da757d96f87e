"""Driving the asyncio peers from plain code, on uvloop."""

import asyncio
from contextlib import closing, contextmanager

import uvloop


@contextmanager
def event_loop():
    """Yields the function that runs a coroutine to its end."""
    with closing(uvloop.new_event_loop()) as loop:
        asyncio.set_event_loop(loop)
        yield loop.run_until_complete


async def together(work, copies):
    await asyncio.gather(*(work() for _ in range(copies)))


async def share(send, batches, connections):
    """Send the batches over that many connections at once."""

    async def work():
        for batch in batches:
            await send(batch)

    await together(work, connections)
