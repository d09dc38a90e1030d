"""Each system behind one small interface, used as its own manual advises."""

from __future__ import annotations

import concurrent.futures
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

SLOTS = 2
Function = Callable[[Any], Any]


@dataclass
class System:
    submit: Callable[[Function, Any], Any]
    gather: Callable[[list[Any]], list[Any]]
    map: Callable[[Function, Sequence[Any]], list[Any]]
    # Whether what `submit` returns can be the argument of another call.
    chains: bool = True


def results(futures: list[Any]) -> list[Any]:
    return [future.result() for future in futures]


@contextmanager
def xce() -> Iterator[System]:
    import xce

    with xce.LocalCluster(cpus=SLOTS), xce.Executor() as pool:
        yield System(pool.submit, results, lambda call, items: list(pool.map(call, items)))


@contextmanager
def dask() -> Iterator[System]:
    from distributed import Client

    with Client(n_workers=SLOTS, threads_per_worker=1, dashboard_address=None) as client:
        yield System(
            partial(client.submit, pure=False),
            client.gather,
            lambda call, items: client.gather(client.map(call, items, pure=False)),
        )


@contextmanager
def ray() -> Iterator[System]:
    import ray

    ray.init(num_cpus=SLOTS, include_dashboard=False, logging_level="ERROR")
    remote: dict[Function, Any] = {}

    def submit(call: Function, item: Any) -> Any:
        if call not in remote:
            remote[call] = ray.remote(call)
        return remote[call].remote(item)

    yield System(submit, ray.get, lambda call, items: ray.get([submit(call, it) for it in items]))
    ray.shutdown()


def call_into_file(call: Function, item: Any, path: Path) -> None:
    path.write_bytes(pickle.dumps(call(item)))


@contextmanager
def hyperqueue() -> Iterator[System]:
    """HyperQueue's functions return nothing, so each result goes through a file."""
    import cloudpickle
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    workers = WorkerConfig(cores=SLOTS)
    with tempfile.TemporaryDirectory() as folder, LocalCluster(worker_config=workers) as cluster:
        client = cluster.client()

        def start(call: Function, items: Sequence[Any]) -> tuple[Any, list[Path]]:
            job, paths = Job(), [Path(folder, os.urandom(8).hex()) for _ in items]
            task = partial(call_into_file, call)
            for item, path in zip(items, paths, strict=True):
                job.function(task, args=(item, path), stdout=None, stderr=None)
            return client.submit(job), paths

        def gather(jobs: list[Any]) -> list[Any]:
            client.wait_for_jobs([job for job, _ in jobs])
            return [pickle.loads(path.read_bytes()) for _, paths in jobs for path in paths]

        yield System(
            lambda call, item: start(call, [item]),
            gather,
            lambda call, items: gather([start(call, items)]),
            chains=False,
        )


@contextmanager
def submitit() -> Iterator[System]:
    """Its local executor has no slots, so two threads each keep one of its jobs running."""
    import submitit

    with tempfile.TemporaryDirectory() as folder:
        executor = submitit.LocalExecutor(folder)

        def run(call: Function, item: Any) -> Any:
            return executor.submit(call, item).result()

        with concurrent.futures.ThreadPoolExecutor(SLOTS) as threads:
            yield System(
                lambda call, item: threads.submit(run, call, item),
                results,
                lambda call, items: list(threads.map(partial(run, call), items)),
                chains=False,
            )


@contextmanager
def process_pool() -> Iterator[System]:
    with concurrent.futures.ProcessPoolExecutor(SLOTS) as pool:
        yield System(pool.submit, results, lambda call, it: list(pool.map(call, it)), chains=False)


SYSTEMS: dict[str, Callable[[], AbstractContextManager[System]]] = {
    start.__name__: start for start in (xce, dask, ray, hyperqueue, submitit, process_pool)
}
