"""The Python interface of XCE, a batch scheduler for clusters."""

from . import _native, records
from ._client import Client
from ._executor import Executor
from ._future import Future
from ._job import CallResult, Job
from ._local_cluster import LocalCluster
from ._spec import Graph, JobSpec, Step
from .errors import (
    CallFailedError,
    CannotStartError,
    ConflictError,
    DeniedError,
    Error,
    InvalidError,
    NotFoundError,
    OutcomeUnknownError,
    UnreachableError,
)
from .options import Options

__version__ = _native.VERSION
__all__ = [
    "CallFailedError",
    "CallResult",
    "CannotStartError",
    "Client",
    "ConflictError",
    "DeniedError",
    "Error",
    "Executor",
    "Future",
    "Graph",
    "InvalidError",
    "Job",
    "JobSpec",
    "LocalCluster",
    "NotFoundError",
    "Options",
    "OutcomeUnknownError",
    "Step",
    "UnreachableError",
    "records",
]
