"""Running independent tasks on threads, processes or a Dask cluster. Tasks carry their own seeds, so results match."""

import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    CancelledError,
    Executor,
    Future,
    ThreadPoolExecutor,
    wait,
)
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from logitlab.arrays.work import serial_blas, single_threaded, thread_count
from logitlab.config.lookup import own_modules
from logitlab.errors import InputError

_PATIENCE, _WAIT_FOR_WORKERS = 5, 60  # seconds

Progress = Callable[[Iterable[Any], str, int], Iterable[Any]]


def silently(items: Iterable[Any], description: str, total: int) -> Iterable[Any]:
    return items


def _alone(task: Callable[..., Any], argument: Any) -> Any:
    """BLAS stays on one thread: more would fight the other workers, and could change the last digit."""
    with serial_blas(), single_threaded():
        return task(argument)


def _unpacked(parcel: bytes) -> Any:
    try:
        task, argument = pickle.loads(parcel)
    except ImportError as error:
        raise InputError(f"A Dask worker cannot import {error.name}. Install it where the workers run.") from None
    return _alone(task, argument)


def _packed(task: Callable[..., Any], argument: Any) -> bytes:
    """A user's own modules travel with the task, as a Dask worker on another machine has only logitlab."""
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


@dataclass(frozen=True)
class Engine:
    name: str = "local"
    workers: int | None = None
    address: str | None = None

    @contextmanager
    def _dask(self, workers: int) -> Iterator[tuple[Executor, int]]:
        try:
            from distributed import Client, KilledWorker, LocalCluster
        except ImportError:
            raise InputError("parallel=dask needs the dask extra: install logitlab with '.[dask]'.") from None
        with ExitStack() as stack:
            local = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
            target = self.address or stack.enter_context(LocalCluster(n_workers=workers, **local))
            try:
                # Something that is no scheduler may accept the connection and then never answer.
                client = stack.enter_context(
                    _within(_PATIENCE + 1, lambda: Client(target, timeout=_PATIENCE, set_as_default=False))
                )
            except Exception as error:
                cause = str(error).splitlines()[0][:200] if str(error) else f"no answer in {_PATIENCE} s"
                raise InputError(
                    f"No Dask scheduler answers at parallel.address={self.address} ({cause}). "
                    "Give the scheduler's own port, not its dashboard's."
                ) from None
            if not client.nthreads():
                print(f"Waiting up to {_WAIT_FOR_WORKERS} s for a worker to join {self.address}.", file=sys.stderr)
                try:
                    client.wait_for_workers(1, timeout=_WAIT_FOR_WORKERS)
                except TimeoutError:
                    raise InputError(f"The Dask scheduler at {self.address} has no workers. Start one.") from None
            try:
                yield client.get_executor(pure=False), sum(client.nthreads().values())
            except KilledWorker:
                raise BrokenExecutor from None
            except CancelledError:
                raise InputError("The connection to the Dask scheduler was lost. Run again once it is back.") from None

    @contextmanager
    def _executor(self, tasks: int, processes: bool) -> Iterator[tuple[Executor, int]]:
        workers = min(int(self.workers or thread_count()), tasks)
        if self.name == "dask":
            with self._dask(workers) as running:
                yield running
        elif processes and workers > 1:
            from joblib.externals.loky import ProcessPoolExecutor

            pool = ProcessPoolExecutor(workers, initializer=_follow_parent, initargs=(os.getpid(),))
            try:
                yield pool, workers
            finally:
                pool.shutdown(kill_workers=True)
        else:
            threads = ThreadPoolExecutor(workers)
            try:
                with serial_blas():  # the limit is the whole process's, so it is lifted only when every thread is done
                    yield threads, workers
            finally:
                threads.shutdown(wait=False, cancel_futures=True)

    def run(
        self, task: Callable[[Any], Any], arguments: Iterable[Any], total: int, *, processes: bool = False
    ) -> Iterator[tuple[Any, Any]]:
        """Yield each argument with its result, as they finish. Few tasks are in flight, which bounds memory.

        Threads share the data and the compiled sampler. Processes cost seconds to start, but never wait for the GIL.
        """
        if not total:
            return
        flying: dict[Future[Any], Any] = {}

        def landed() -> Iterator[tuple[Any, Any]]:
            for future in wait(flying, return_when=FIRST_COMPLETED).done:
                yield flying.pop(future), future.result()

        try:
            with self._executor(total, processes) as (executor, workers):
                for argument in arguments:
                    call = (_unpacked, _packed(task, argument)) if self.name == "dask" else (_alone, task, argument)
                    flying[executor.submit(*call)] = argument
                    if len(flying) >= 3 * workers:
                        yield from landed()
                while flying:
                    yield from landed()
        except BrokenExecutor:
            raise InputError(
                "A worker died, perhaps for lack of memory. Run again with fewer parallel.workers."
            ) from None
