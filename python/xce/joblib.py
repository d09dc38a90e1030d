"""A backend for joblib, and so for scikit-learn. Importing this module registers it as "xce"."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from joblib import register_parallel_backend
from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

from ._executor import Executor
from ._future import Future


class Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """Runs joblib's tasks on an executor, or else on one of its own with these job options."""

    supports_retrieve_callback = True
    default_n_jobs = -1

    def __init__(
        self, executor: Executor | None = None, nesting_level: int | None = None, **options: Any
    ) -> None:
        super().__init__(nesting_level=nesting_level)
        self._executor, self._options = executor, options
        # Several loops may use one backend at a time, so each future has its `Parallel`.
        self._open: dict[Future[Any], object] = {}

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        cpus = self._pool()._client.cluster().cpus
        # With one job, joblib would make the calls in this process.
        return max(2, cpus + 1 + (n_jobs or -1))

    def configure(self, n_jobs: int = 1, parallel: Any = None, **ignored: Any) -> int:
        self.parallel = parallel
        return self.effective_n_jobs(n_jobs)

    def submit(
        self, func: Callable[[], Any], callback: Callable[[Any], object] | None = None
    ) -> Future[Any]:
        future = self._pool().submit(func)
        self._open[future] = getattr(callback, "parallel", None)
        future.add_done_callback(lambda _: self._open.pop(future))
        if callback is not None:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        for future, parallel in list(self._open.items()):
            if getattr(parallel, "_aborting", True):
                future.terminate()

    def terminate(self) -> None:
        self.reset_batch_stats()

    def _pool(self) -> Executor:
        if self._executor is None:
            self._executor = Executor(**self._options)
        return self._executor


register_parallel_backend("xce", Backend)
