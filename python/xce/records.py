"""The cluster's answers, with the fields of `xcectl --json`. `make fixtures` writes this file."""

from __future__ import annotations

from datetime import datetime
from typing import Any, Literal, Optional, Union

from ._record import Record


class Job(Record):
    id: int
    index: Optional[int]
    name: str
    user: str
    queue: str
    state: State
    exit_code: Optional[int]
    signal: Optional[int]
    reason: Optional[Reason]
    attempt: int
    hosts: list[str]
    submitted_at: datetime
    started_at: Optional[datetime]
    ended_at: Optional[datetime]
    counts: Optional[Counts]
    cpus: int
    mem: Optional[int]
    gpus: float
    time_limit: Optional[float]
    priority: int
    post_exec: Optional[Exit]
    flow: Optional[Step]


State = Literal["pending", "held", "running", "suspended", "done", "failed", "cancelled"]


class Reason(Record):
    code: str
    text: str


class Counts(Record):
    pending: int
    held: int
    running: int
    suspended: int
    done: int
    failed: int
    cancelled: int


class Exit(Record):
    exit_code: Optional[int]
    signal: Optional[int]


class Step(Record):
    id: int
    name: str
    steps: int
    after: list[int]


class JobDetail(Record):
    id: int
    index: Optional[int]
    name: str
    user: str
    queue: str
    state: State
    exit_code: Optional[int]
    signal: Optional[int]
    reason: Optional[Reason]
    attempt: int
    hosts: list[str]
    submitted_at: datetime
    started_at: Optional[datetime]
    ended_at: Optional[datetime]
    counts: Optional[Counts]
    cpus: int
    mem: Optional[int]
    gpus: float
    time_limit: Optional[float]
    priority: int
    post_exec: Optional[Exit]
    flow: Optional[Step]
    command: Optional[list[str]]
    script: Optional[str]
    function: Optional[str]
    image: Optional[str]
    cwd: Optional[str]
    array: Optional[str]
    throttle: Optional[int]
    elastic: Optional[bool]
    type: Optional[str]
    resources: Optional[dict[str, int]]
    require: Optional[list[str]]
    dependencies: Optional[list[Dependency]]
    retries: Optional[int]
    account: Optional[str]
    comment: Optional[str]
    options: Optional[list[str]]
    stdout: Optional[str]
    stderr: Optional[str]
    checkpoint_dir: Optional[str]
    checkpoints: int
    checkpointed_at: Optional[datetime]
    attempts: list[Attempt]
    suggested_mem: Optional[int]
    goodput: Optional[Goodput]


class Dependency(Record):
    id: int
    index: Optional[int]
    condition: str


class Attempt(Record):
    index: Optional[int]
    attempt: int
    host: str
    cpus: int
    mem: Optional[int]
    gpus: list[str]
    started_at: datetime
    ended_at: Optional[datetime]
    exit_code: Optional[int]
    signal: Optional[int]
    reason: Optional[Reason]
    run_time: Optional[float]
    cpu_time: Optional[float]
    peak_mem: Optional[int]
    gpu_utilisation: Optional[float]
    gpu_peak_mem: Optional[int]
    gpu_energy: Optional[float]
    queue: Optional[str]
    account: Optional[str]
    post_exec: Optional[Exit]
    members: list[Member]
    first_failure: Optional[FirstFailure]


class Member(Record):
    member: int
    host: str
    rank: int
    generation: int
    slots: int
    gpus: list[str]
    exit_code: Optional[int]
    signal: Optional[int]
    reason: Optional[Reason]
    cpus: int
    started_at: datetime
    run_time: Optional[float]


class FirstFailure(Record):
    host: str
    text: str


class Goodput(Record):
    share: Optional[float]
    useful: float
    waiting: float
    restarting: float
    lost_work: float


class Why(Record):
    id: int
    index: Optional[int]
    reason: Optional[Reason]
    facts: dict[str, Any]
    expected_start: Optional[datetime]
    state: State


class Reading(Record):
    run_time: float
    cpu_time: float
    mem: int


class Flow(Record):
    id: int
    name: str
    state: State
    counts: Counts
    submitted_at: datetime
    ended_at: Optional[datetime]
    steps: list[FlowStep]


class FlowStep(Record):
    id: int
    index: Optional[int]
    name: str
    user: str
    queue: str
    state: State
    exit_code: Optional[int]
    signal: Optional[int]
    reason: Optional[Reason]
    attempt: int
    hosts: list[str]
    submitted_at: datetime
    started_at: Optional[datetime]
    ended_at: Optional[datetime]
    counts: Optional[Counts]
    cpus: int
    mem: Optional[int]
    gpus: float
    time_limit: Optional[float]
    priority: int
    post_exec: Optional[Exit]
    flow: Optional[Step]
    ready_at: Optional[datetime]
    critical: bool


class Event(Record):
    sequence: int
    at: datetime
    kind: str
    id: Optional[int]
    index: Optional[int]
    user: Optional[str]
    queue: Optional[str]
    attempt: Optional[int]
    host: Optional[str]
    state: Union[State, str, None]
    exit_code: Optional[int]
    signal: Optional[int]
    reason: Union[Reason, str, None]
    open: Optional[bool]
    active: Optional[bool]
    generation: Optional[int]
    size: Optional[int]
    kept: Optional[int]
    leader: Optional[str]
    action: Optional[str]


class Cluster(Record):
    id: str
    version: str
    level: int
    leader: str
    term: int
    candidates: list[Candidate]
    scheduler: Optional[str]
    hosts: int
    hosts_ok: int
    cpus: int
    cpus_used: int
    counts: Counts
    heartbeat_interval: float
    inactive_heartbeat_count: int
    host_lost_after: float
    kill_grace: float


class Candidate(Record):
    name: str
    address: str
    role: str
    lag: int
    version: Optional[str]
    level: Optional[int]


class Host(Record):
    name: str
    state: str
    reason: Optional[str]
    since: datetime
    cpus: int
    cpus_used: int
    mem: int
    mem_used: int
    disk: int
    disk_used: int
    gpus: int
    gpus_used: float
    gpu_ids: list[str]
    gpu_devices: list[Gpu]
    gpu_confinement: Optional[str]
    gpu_failure: Optional[str]
    labels: dict[str, str]
    resources: dict[str, int]
    resources_used: dict[str, int]
    types: dict[str, Cost]
    types_only: bool
    only_user: Optional[str]
    containment: str
    jobs: int
    version: str
    level: int
    reservations: list[str]


class Gpu(Record):
    host: str
    id: str
    uuid: Optional[str]
    model: Optional[str]
    mem: Optional[int]
    numa_node: Optional[int]
    linked: list[str]
    state: str
    reason: Optional[str]
    held: float
    jobs: list[int]
    utilisation: Optional[float]
    mem_used: Optional[int]


class Cost(Record):
    cpus: int
    mem: int
    gpus: float
    resources: dict[str, int]


class Queue(Record):
    name: str
    open: bool
    active: bool
    priority: int
    policy: str
    placement: str
    preempt: Optional[str]
    largest_first: bool
    fair_share: bool
    users: list[str]
    hosts: list[str]
    default_time: Optional[float]
    default_mem: Optional[int]
    max_time: Optional[float]
    max_mem: Optional[int]
    max_cpus: Optional[int]
    max_gpus: Optional[float]
    max_running: Optional[int]
    max_running_per_user: Optional[int]
    max_running_per_group: Optional[int]
    gpu_idle_timeout: Optional[float]
    max: dict[str, float]
    max_per_user: dict[str, float]
    min_gpus: Optional[float]
    preempt_grace: Optional[float]
    preempt_after: Optional[float]
    host_lost_after: Optional[float]
    counts: Counts


class Account(Record):
    name: str
    parent: Optional[str]
    members: list[str]
    share: int
    held: dict[str, float]
    guaranteed: dict[str, float]
    max: dict[str, float]
    max_per_user: dict[str, float]
    budget: Optional[Budget]
    budget_left: Optional[BudgetLeft]
    share_fraction: float
    usage_fraction: float
    standing: float


class Budget(Record):
    cpu_hours: Optional[float]
    gpu_hours: Optional[float]
    period: str


class BudgetLeft(Record):
    cpu_hours: Optional[float]
    gpu_hours: Optional[float]
    until: datetime


class Resource(Record):
    name: str
    host_group: Optional[str]
    count: int
    used: int
    holders: list[int]


class Reservation(Record):
    name: str
    hosts: list[str]
    users: list[str]
    start: datetime
    end: datetime
