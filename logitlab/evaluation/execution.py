"""Running independent tasks on threads, processes or a Dask cluster. Tasks carry their own seeds,
so results match."""

import math
import os
import pickle
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from logitlab.arrays.work import serial_blas, single_threaded, thread_count
from logitlab.config.lookup import own_modules
from logitlab.config.schema import ParallelSettings
from logitlab.errors import InputError

_PATIENCE = 5  # seconds
_WAIT_FOR_WORKERS = 60
_AHEAD = 6  # tasks in flight for each worker; few, which bounds memory
_MOST_BLOCKS = 32

Task = Callable[[Any], Any]
Progress = Callable[[Iterable[Any], str, int], Iterable[Any]]


def silently(items: Iterable[Any], description: str, total: int) -> Iterable[Any]:
    return items


def _alone(task: Task, argument: Any) -> Any:
    """BLAS stays on one thread: more would fight the other workers, and could change the last
    digit."""
    with serial_blas(), single_threaded():
        return task(argument)


def _unpacked(parcel: bytes) -> Any:
    try:
        task, argument = pickle.loads(parcel)
    except ImportError as error:
        raise InputError(f"A Dask worker cannot import {error.name}. Install it where the workers run.") from None
    return _alone(task, argument)


def _packed(task: Task, argument: Any) -> bytes:
    """A user's own modules travel with the task, as a Dask worker on another machine has only
    logitlab."""
    import cloudpickle

    for module in own_modules():
        cloudpickle.register_pickle_by_value(module)
    return cloudpickle.dumps((task, argument))


def _within(seconds: float, action: Callable[[], Any]) -> Any:
    outcome: Future[Any] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(action())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    return outcome.result(seconds)


def _follow_parent(parent: int) -> None:
    """A worker leaves Ctrl-C to its parent, and ends with it even after kill -9."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.3)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def _on_dask(address: str | None, workers: int) -> Iterator[tuple[Executor, int]]:
    try:
        from distributed import Client, KilledWorker, LocalCluster
    except ImportError:
        raise InputError("parallel=dask needs the dask extra: install logitlab with '.[dask]'.") from None
    with ExitStack() as stack:
        target = address or stack.enter_context(
            LocalCluster(n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
        )
        try:
            # Something that is no scheduler may accept the connection and then never answer.
            connect = partial(Client, target, timeout=_PATIENCE, set_as_default=False)
            client = stack.enter_context(_within(_PATIENCE + 1, connect))
        except Exception as error:
            cause = str(error).partition("\n")[0] or f"no answer in {_PATIENCE} s"
            raise InputError(
                f"No Dask scheduler answers at parallel.address={address} ({cause:.200}). "
                "Give the scheduler's own port, not its dashboard's."
            ) from None
        if not client.nthreads():
            print(f"Waiting up to {_WAIT_FOR_WORKERS} s for a worker to join {address}.", file=sys.stderr)
            try:
                client.wait_for_workers(1, _WAIT_FOR_WORKERS)
            except TimeoutError:
                raise InputError(f"The Dask scheduler at {address} has no workers. Start one.") from None
        try:
            yield client.get_executor(pure=False), sum(client.nthreads().values())
        except KilledWorker:
            raise BrokenExecutor from None
        except CancelledError:
            raise InputError("The connection to the Dask scheduler was lost. Run again once it is back.") from None


def run(task: Task, arguments: Sequence[Any], parallel: ParallelSettings, processes: bool) -> Iterator[Any]:
    """Each argument's result, in order.

    Threads share the data and the compiled sampler. Processes cost seconds to start, but never wait
    for the GIL.
    """
    if not arguments:
        return
    workers = min(parallel.workers or thread_count(), len(arguments))
    calls: Iterable[Any] = ((_alone, task, argument) for argument in arguments)
    flying: deque[Future[Any]] = deque()
    try:
        with ExitStack() as stack:
            if parallel.name == "dask":
                executor, workers = stack.enter_context(_on_dask(parallel.address, workers))
                calls = ((_unpacked, _packed(task, argument)) for argument in arguments)
            elif processes and workers > 1:
                from joblib.externals.loky import ProcessPoolExecutor

                executor = ProcessPoolExecutor(workers, initializer=partial(_follow_parent, os.getpid()))
                stack.callback(executor.shutdown, kill_workers=True)
            else:
                executor = ThreadPoolExecutor(workers)
                stack.callback(executor.shutdown, wait=False, cancel_futures=True)
                stack.enter_context(serial_blas())  # the limit is the whole process's
            for call in calls:
                flying.append(executor.submit(*call))
                if len(flying) > _AHEAD * workers:
                    yield flying.popleft().result()
            for future in flying:
                yield future.result()
    except BrokenExecutor:
        raise InputError("A worker died, perhaps for lack of memory. Run again with fewer parallel.workers.") from None


def in_blocks(
    task: Task,
    count: int,
    parallel: ParallelSettings,
    progress: Progress,
    description: str,
    processes: bool = False,
) -> list[Any]:
    """`task` of each number below `count`. They go in blocks, as handing one over can cost more
    than a small fit."""
    size = math.ceil(count / _MOST_BLOCKS)
    blocks = [range(count)[first : first + size] for first in range(0, count, size)]
    results = run(lambda block: list(map(task, block)), blocks, parallel, processes)
    return [result for block in progress(results, description, len(blocks)) for result in block]
