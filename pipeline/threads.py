"""Threads inside one job. Arrow, NumPy and the tokenizers all release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from pipeline.errors import InputError

T = TypeVar("T")


def usable_cores() -> int:
    return (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()) or 1


def in_order(jobs: Iterable[Callable[[], T]], threads: int) -> Iterator[T]:
    """Run jobs on threads, taking only a few ahead. Results and errors come in the jobs' order."""
    if threads == 1:
        yield from (job() for job in jobs)
        return
    running: deque[Future[T]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        try:
            for job in jobs:
                running.append(pool.submit(job))
                if len(running) > threads:
                    yield running.popleft().result()
        except InputError as error:
            running.append(Future())
            running[-1].set_exception(error)
        while running:
            yield running.popleft().result()
