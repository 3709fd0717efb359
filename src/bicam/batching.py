"""The one loop that works through items in batches, and halves a batch that does not fit."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby, islice
from os import cpu_count

from bicam.errors import is_out_of_memory


def in_batches[T, U](
    work: Callable[[list[T]], U],
    items: Iterable[T],
    size: Callable[[T], int],
    kind: Callable[[T], Hashable] = lambda item: None,
    split_on: tuple[type[Exception], ...] = (),
) -> Iterator[U]:
    """The result of `work` on each batch, in order.

    A batch holds neighbours of one `kind`, as many as `size` says for the first. Where memory
    runs out it is halved, and later batches of its kind stay that small. An error in `split_on`,
    which a single item may have caused, halves only that batch.
    """
    fitting: dict[Hashable, int] = {}
    for key, alike in groupby(items, kind):
        for first in alike:
            count = fitting.get(key) or size(first)
            waiting = [[first, *islice(alike, count - 1)]]  # noqa: B031
            while waiting:
                batch = waiting.pop()
                half = (len(batch) + 1) // 2
                if len(batch) <= fitting.get(key, count):
                    try:
                        result = work(batch)
                    except Exception as error:
                        is_too_large = is_out_of_memory(error)
                        if len(batch) == 1 or not (is_too_large or isinstance(error, split_on)):
                            raise
                        if is_too_large:
                            fitting[key] = half
                    else:
                        yield result
                        del result  # Or it would be held during the next batch's work.
                        continue
                waiting += [batch[half:], batch[:half]]


def read_ahead[T, U](function: Callable[[T], U], items: Iterable[T], depth: int) -> Iterator[U]:
    """`map` on threads, never more than `depth` items ahead of the consumer."""
    pool = ThreadPoolExecutor(min(8, cpu_count() or 1))
    waiting: deque[Future[U]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > depth:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
