"""Seeded random jobs and steps, and what the Slurm or the look-alikes on PATH make of them.

The cluster must be idle, with three nodes of 8 CPUs, 4096 MB and 4 GPUs, and two licences `tool`.
Each job takes both licences, so that it has the cluster to itself.

    random_jobs.py FIRST COUNT > answers.jsonl
"""

import json
import random
import subprocess
import sys
import time
from pathlib import Path

JOB_VARIABLES = """JOB_NUM_NODES NTASKS TASKS_PER_NODE JOB_CPUS_PER_NODE CPUS_ON_NODE CPUS_PER_TASK
    NTASKS_PER_NODE GPUS GPUS_ON_NODE GPUS_PER_TASK MEM_PER_NODE MEM_PER_CPU MEM_PER_GPU"""
TASK_VARIABLES = """PROCID LOCALID NODEID NTASKS NNODES JOB_NUM_NODES CPUS_ON_NODE CPUS_PER_TASK
    STEP_ID STEP_NUM_NODES STEP_NUM_TASKS STEP_TASKS_PER_NODE GTIDS"""
ACCOUNTING = "State,ExitCode,NNodes,NTasks,AllocCPUS,AllocTRES"
# How long a queue may stand still before its first job is taken to wait for ever.
PATIENCE = 8


def job_options(pick):
    nodes, each = pick([1, 1, 2, 2, 3]), pick([1, 1, 2, 2, 3, 4])
    shape = pick(
        [
            "",
            f"-N{nodes}",
            f"-n{pick([1, 2, 3, 4, 6, 8, 12])}",
            f"-N1 -n{pick([2, 3, 4, 6, 9])}",
            f"-N{nodes} -n{pick([nodes, nodes * each, 5])}",
            f"-N{nodes} --ntasks-per-node={each}",
            f"-N{nodes} --ntasks-per-node={each}",
            f"-n{nodes * each} --ntasks-per-node={each}",
            f"-N{nodes} -n{nodes * each} --ntasks-per-node={each}",
        ]
    )
    gpus = pick(
        [
            *[""] * 4,
            f"--gres=gpu:{pick([1, 2, 4, 5])}",
            f"--gres=gpu:{each}",
            f"--gpus-per-node={pick([1, 2, 4])}",
            f"--gpus-per-task={pick([1, 1, 2])}",
            f"--gpus={pick([1, 2, nodes, nodes * each])}",
        ]
    )
    cpus = pick(["", "", "-c1", "-c2", "-c2", "-c3", "-c4"])
    memory = ["--mem=200", "--mem=1G", "--mem=0", "--mem-per-cpu=100", "--mem-per-cpu=300"]
    memory += ["--mem-per-cpu=100", "--mem=600", "--mem=500M", pick(["--mem=5G", "--mem=2G"])]
    if gpus:
        memory.append("--mem-per-gpu=400")
        cpus = pick([cpus] * 5 + ["--cpus-per-gpu=2"])
    whole = pick([""] * 11 + ["--exclusive"])
    return " ".join(f"{shape} {cpus} {gpus} {pick(memory)} {whole}".split())


def step_options(pick, has_gpus):
    shape = ["", "", "", "", "-n1", "-N1 -n1", "-N1 -n2", "-n2", "-N2 -n2", "--ntasks-per-node=1"]
    gpus = ["--gres=gpu:1", "--gres=none", "--gpus-per-task=1", "--gpus-per-node=2"]
    gpus += ["--gpu-bind=single:1", "--gpu-bind=none"]
    parts = [
        pick(shape),
        pick(["", "", "", "-c1", "-c2", "--exact", "--overlap"]),
        pick([""] * 8 + gpus) if has_gpus else pick([""] * 20 + gpus[:2]),
        pick([""] * 8 + ["--mem=100", "--mem-per-cpu=50"]),
    ]
    return " ".join(part for part in parts if part)


def request(seed):
    pick = random.Random(seed).choice
    job = job_options(pick)
    step = step_options(pick, "gpu" in job)
    return {"seed": seed, "job": job, "step": step, "exit": pick([0, 0, 0, 3])}


def report(variables):
    pairs = " ".join(f"{name}=$SLURM_{name}" for name in variables.split())
    return f'echo "{pairs} CUDA=$CUDA_VISIBLE_DEVICES"'


def run(*words):
    return subprocess.run(words, capture_output=True, text=True, check=False)


def submit(asked):
    script = f"""{report(JOB_VARIABLES)}
        timeout {PATIENCE} srun {asked["step"]} sh task {asked["exit"]} < /dev/null"""
    files = ["-o", "%j.out", "-e", "%j.err"]
    words = ["--parsable", "-Ltool:2", *files, *asked["job"].split(), "--wrap", script]
    return run("sbatch", *words).stdout.strip()


def drain():
    seen, since = None, time.monotonic()
    while waiting := run("squeue", "-h", "-Si", "-o%i %t").stdout.split():
        if waiting != seen or set(waiting[1::2]) != {"PD"}:
            seen, since = waiting, time.monotonic()
        elif time.monotonic() - since > PATIENCE:
            run("scancel", waiting[0])
        time.sleep(0.3)


def accounting(ids):
    """The rows of each job, once all of them have ended."""
    while True:
        rows = {}
        for line in run(
            "sacct", "-nPj", ",".join(ids), "-oJobID," + ACCOUNTING
        ).stdout.splitlines():
            name, *values = line.split("|")
            job, _, step = name.partition(".")
            rows.setdefault(job, {})[step or "job"] = dict(
                zip(ACCOUNTING.split(","), values, strict=True)
            )
        states = {row["State"] for job in rows.values() for row in job.values()}
        if len(rows) == len(ids) and not states & {"PENDING", "RUNNING"}:
            return rows
        time.sleep(0.3)


def answer(job, rows):
    output = Path(f"{job}.out")
    if not job or not output.exists():
        return None
    lines = output.read_text().splitlines()
    script, *tasks = [dict(pair.split("=") for pair in line.split()) for line in lines]
    tasks.sort(key=lambda task: int(task["PROCID"]))
    return {"script": script, "tasks": tasks, "rows": rows[job]}


def answers(requests):
    """Yields each request with its `answer`, which is None for a job that never runs."""
    Path("task").write_text(f'{report(TASK_VARIABLES)}\n[ "$SLURM_PROCID" != 0 ] || exit "$1"\n')
    for start in range(0, len(requests), 100):
        some = requests[start : start + 100]
        ids = [submit(asked) for asked in some]
        drain()
        rows = accounting([job for job in ids if job])
        for asked, job in zip(some, ids, strict=True):
            yield asked | {"answer": answer(job, rows)}


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for result in answers([request(seed) for seed in range(first, first + count)]):
        print(json.dumps(result), flush=True)
