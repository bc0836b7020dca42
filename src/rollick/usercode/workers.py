"""Several workers of one function, each with a thread that waits for it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import LifoQueue
from typing import Any, TypeVar

from rollick.usercode.worker import Worker

T = TypeVar("T")


class Workers:
    def __init__(self, workers: list[Worker]) -> None:
        self._all = workers
        self._idle: LifoQueue[Worker] = LifoQueue()  # Last in, first out: one starts only if the others are busy.
        for worker in workers:
            self._idle.put(worker)
        # Threads keep the deadlines, because the event loop may be held up by the model for longer than a timeout.
        self._threads = ThreadPoolExecutor(len(workers), "worker")

    def start(self) -> Any:
        """Starts them all now, or again, and returns the function's `summary`."""
        return list(self._threads.map(Worker.start, self._all)).pop()

    async def lend(self, use: Callable[..., T], *arguments: Any) -> T:
        """Calls `use` in a thread, with an idle worker and the arguments."""

        def used() -> T:
            worker = self._idle.get()
            try:
                return use(worker, *arguments)
            finally:
                self._idle.put(worker)

        return await asyncio.wrap_future(self._threads.submit(used))

    def close(self) -> None:
        """Kills them, busy or not."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._all:
            worker.interrupt()
        self._threads.shutdown()
        with ThreadPoolExecutor(len(self._all)) as threads:
            list(threads.map(Worker.stop, self._all))
