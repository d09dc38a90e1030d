"""The job options, as keyword arguments. `make fixtures` writes this file."""

from typing import TypedDict

from ._values import Value, Values


class Options(TypedDict, total=False):
    name: Value
    """The job's name [default: the program's]."""
    queue: Value
    """The queue to wait in, or several, of which the first to start the job gets it [default: the first]."""
    cpus: Value
    """CPUs for each task [default: 1]."""
    mem: Value
    """Memory for each task, such as 4G; more ends it. auto or auto:MAX sizes it by your earlier jobs of this name."""
    disk: Value
    """Scratch space to set aside for each task."""
    gpus: Value
    """GPUs for each task, or a share of one, such as 0.5."""
    gpu_model: Value
    """Only GPUs of these models, such as h100,a100; one GPU unless --gpus says more."""
    gpu_mem: Value
    """Memory on each GPU; without --gpus, takes that share of one."""
    whole_cores: bool
    """Counts --cpus in physical cores, each with all of its threads."""
    resource: Values
    """A counted resource for each task, such as a licence; may be repeated."""
    gpus_per_node: Value
    """Whole GPUs for each host, which all of its tasks see."""
    mem_per_node: Value
    """Memory for each host, whatever its tasks, or all."""
    resource_per_job: Values
    """A counted resource once for the whole job; may be repeated."""
    require: Values
    """A label that the host must have; also K=V1,V2, K!=V and host=n[1-4],@group; may be repeated."""
    type: Value
    """A task type: runs only on hosts that serve it, at their cost."""
    nodes: Value
    """Hosts to run on; with a range, the command runs on each and the job is elastic."""
    tasks: Value
    """Tasks in all; with a range, the command runs as each and the job is elastic."""
    tasks_per_node: Value
    """Tasks on each host, or with --tasks the most."""
    within: Value
    """All hosts share one value of this label of the topology, such as rack."""
    replace: Value
    """Replaces up to N failed members of an elastic job [default: one ends it]."""
    keep_open: bool
    """Keeps an elastic job open for a resize once its members have exited."""
    exclusive: bool
    """Takes whole hosts."""
    time: Value
    """Time limit, such as 90s, 2h30m or 1:30:00."""
    priority: Value
    """Higher starts sooner within the queue [default: 0]."""
    hold: bool
    """Waits until it is released."""
    array: Value
    """One element for each index, such as 1-100:2,7; %4 at the end runs 4 at a time."""
    after_ok: Values
    """Starts once these jobs are done."""
    after_any: Values
    """Starts once these jobs have ended in any way."""
    after_fail: Values
    """Starts once these jobs have failed or been cancelled."""
    after_each: Values
    """Each element starts once the same element of these arrays is done."""
    after_post: Values
    """Starts once these jobs are done and their post-exec succeeded."""
    after_start: Values
    """Starts once these jobs have started."""
    begin: Value
    """Starts no sooner than +10m, 22:00 or 2030-01-31T22:00."""
    retries: Value
    """Runs again up to N times after a failure."""
    retry_on: Value
    """Only these exit codes use the retries, such as 75,143."""
    preemptible: bool
    """Lets a job that cannot be requeued borrow what others are guaranteed, and be ended for it."""
    retry_delay: Value
    """The wait before the first retry, which then doubles [default: 1s]."""
    mem_growth: Value
    """After running out of memory, runs again with F times as much."""
    no_requeue: bool
    """Never runs again because its host left or it was preempted."""
    host_lost_after: Value
    """Gives up a host of this job once it has been silent for this long; at least 5s."""
    stall_after: Value
    """Restarts the job after this long without output, a checkpoint or a touch of $XCE_HEARTBEAT."""
    now: bool
    """Starts at once, or is refused with the reason."""
    key: Value
    """Makes the submission safe to repeat: the same key gives the same job."""
    env: Values
    """Sets a variable; may be repeated."""
    cwd: Value
    """The folder to run in [default: this one]."""
    stdout: Value
    """Where output goes, or none; %j is the id, %a the index [default: xce-%j.out]."""
    stderr: Value
    """Where errors go, or none [default: with the output]."""
    stdin: Value
    """The file that input comes from [default: none]."""
    append: bool
    """Adds to the output files, instead of emptying them first."""
    group: Value
    """Runs with this one of your Unix groups as the primary group."""
    warn: Value
    """Signals the first process this long before the time limit, and when the job is preempted [default: @1m]."""
    warn_tasks: Value
    """Like --warn, but signals the job's tasks."""
    pre_exec: Value
    """A shell command to run first; if it fails, the job waits again."""
    post_exec: Value
    """A shell command to run afterwards, however the job ended."""
    checkpoint_signal: Value
    """The signal that asks the job to write a checkpoint."""
    checkpoint_every: Value
    """Asks for a checkpoint this often."""
    checkpoint_before: Value
    """Asks for a checkpoint this long before the time limit, and before its host drains or stops."""
    checkpoint_dir: Value
    """The folder for checkpoints [default: xce-%j.checkpoint]."""
    account: Value
    """The account to charge, or a free label if the cluster has none."""
    comment: Value
    """A note that is kept with the job."""
    notify: Value
    """Sends a message at these of start, end, fail, preempt, requeue and timeout, or at all."""
    notify_to: Value
    """Who gets the mail, as far as the site allows; alone, it means --notify end [default: you]."""
    image: Value
    """Runs in a container: FILE.sif, ./FOLDER, docker://NAME, or a name that Podman knows."""
    function: Value
    """Calls this function of a shared object, in place of a command."""
    input: Value
    """The bytes that the function gets."""
    pool: Value
    """Lets your function tasks of this pool take over each other's warm helper processes."""
