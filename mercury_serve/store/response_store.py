"""Reads, writes and expires stored responses for the event loop, within time limits."""

import asyncio
import logging
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from mercury_engines import MercuryError
from mercury_serve.config import Settings
from mercury_serve.lanes import Lane, LongWorkLane
from mercury_serve.protocol.access import Key, tenant_of
from mercury_serve.protocol.body import Json
from mercury_serve.protocol.errors import ApiError
from mercury_serve.store.database import Store, off_loop, unavailable
from mercury_serve.store.owners import Owners
from mercury_serve.store.turns import Turns, sweep_turns

logger = logging.getLogger(__name__)

T = TypeVar("T")

READ_SECONDS = 30.0
WRITE_SECONDS = 3.0
"""How long a finished answer waits for its copy to be stored."""
_LEAST_WRITE_SECONDS = 0.5  # A deadline shortens that wait, but not below this.
_SENDING_SECONDS = 0.1  # What it leaves of the deadline.
_POLL_SECONDS, _SWEEP_SECONDS = 2.0, 600.0


class ResponseStore:
    def __init__(self, store: Store, owners: Owners, settings: Settings) -> None:
        self._store, self._owners = store, owners
        self._limits = settings.response_store_seconds, settings.response_store_bytes
        # Reads go on while a write waits for a lock, so the two have threads of their own.
        self._reads = LongWorkLane("response-reads", threads=8, share=2)
        self._writes = Lane("response-writes", threads=8, share=2)

    async def read(self, key: Key | None, use: Callable[[Turns], T]) -> T:
        return await self._using(self._reads, key, use)

    async def delete(self, key: Key | None, response_id: str) -> None:
        await self._using(self._writes, key, lambda turns: turns.delete(response_id))

    async def keep(
        self,
        key: Key | None,
        sources: Collection[str],
        make_row: Callable[[], Json],
        seconds_left: float,
    ) -> bool:
        """Stores a response that builds on `sources`, and returns whether it did.

        An answer is worth more than its copy, so a store that fails or is slow only makes this false.
        """

        def write() -> Callable[[], None]:
            turns, row = Turns(self._store, self._owners.of(key, will_write=True)), make_row()
            turns.add(row, sources, *self._limits)
            return partial(turns.delete, row["id"])

        def take_back(written: Future[Callable[[], None]]) -> None:
            """The caller has been told that nothing is stored, so nothing may be."""
            if not (written.cancelled() or written.exception()):
                self._writes.submit(tenant_of(key), written.result())

        seconds = min(WRITE_SECONDS, max(_LEAST_WRITE_SECONDS, seconds_left - _SENDING_SECONDS))
        writing = self._writes.submit(tenant_of(key), write)
        try:
            await asyncio.wait_for(asyncio.wrap_future(writing), seconds)
        except TimeoutError:
            writing.add_done_callback(take_back)
            logger.warning("A response was not stored, since that took over %.1f s", seconds)
        except (ApiError, MercuryError) as error:
            logger.warning("A response was not stored: %s", error)
        else:
            return True
        return False

    async def _using(self, lane: Lane, key: Key | None, use: Callable[[Turns], T]) -> T:
        try:
            async with asyncio.timeout(READ_SECONDS):
                return await lane.run(
                    tenant_of(key), lambda: use(Turns(self._store, self._owners.of(key)))
                )
        except TimeoutError:
            raise unavailable() from None


async def expire_responses(store: Store) -> None:
    """Deletes every owner's expired responses now and then, until it is cancelled."""
    while not store.exists:
        await asyncio.sleep(_POLL_SECONDS)
    while True:
        try:
            await off_loop(sweep_turns, store)
        except Exception as error:
            logger.warning("Expired responses were not deleted: %s", error)
        await asyncio.sleep(_SWEEP_SECONDS)
