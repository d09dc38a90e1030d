"""Compares the look-alikes on PATH with what a real Slurm has answered to `random_jobs.py`.

    differences.py answers.jsonl [OURS.jsonl]

It fails on any difference that docs/slurm.md does not list. The second file keeps our own answers, and
is read in their place if it is there.
"""

import json
import sys
from collections import Counter
from pathlib import Path

from random_jobs import answers


def flatten(answer):
    """Each figure by a name. GPUs are numbered anew on each node, as any of a node's may be chosen."""
    figures = {f"script.{name}": value for name, value in answer["script"].items()}
    figures["script.CUDA"] = len(answer["script"]["CUDA"].replace(",", " ").split())
    figures["tasks"] = len(answer["tasks"])
    seen = {}
    for task in answer["tasks"]:
        numbers = seen.setdefault(task["NODEID"], {})
        gpus = [numbers.setdefault(gpu, len(numbers)) for gpu in task["CUDA"].split(",") if gpu]
        own = task | {"CUDA": gpus}
        figures |= {f"task{task['PROCID']}.{name}": value for name, value in own.items()}
    for step, row in answer["rows"].items():
        resources = dict(item.split("=") for item in row["AllocTRES"].split(",") if item)
        own = {name: value for name, value in row.items() if name != "AllocTRES"} | resources
        figures |= {f"{step}.{name}": value for name, value in own.items()}
    return figures


def differences(theirs, ours):
    if theirs is None or ours is None:
        return {} if theirs is ours else {"runs": (theirs is not None, ours is not None)}
    theirs, ours = flatten(theirs), flatten(ours)
    pairs = {name: (theirs.get(name), ours.get(name)) for name in theirs | ours}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def listed_reason(asked, different):
    """The entry of the manual's tables that covers all of these differences, if there is one."""
    job, step, theirs = asked["job"], asked["step"], asked["answer"]
    names = {name.rpartition(".")[2] for name in different}
    for script in ["script.JOB_CPUS_PER_NODE", "script.TASKS_PER_NODE"]:
        if script in different and "--ntasks-per-node" not in job and "-N1" not in job:
            return "tasks are spread evenly" if "-n" in job else None
    if not theirs and "--gpus-per-task" in job and "-n" not in job.lower():
        return "--gpus-per-task needs no number of tasks"
    if "--cpus-per-gpu" in job and (not theirs or "script.JOB_CPUS_PER_NODE" in different):
        return "--cpus-per-gpu is rounded up for each task"
    if "--gpus=" in job and different.keys() & {"job.gres/gpu", "script.CUDA"}:
        return "each node gets equally many of --gpus"
    if theirs and "gpu" in job and "--g" in step and "gpu-bind" not in step:
        is_mixed = "--gpus-per-task" in job or "--gpus=" in job
        if not theirs["tasks"] or (is_mixed and "CUDA" in names):
            return "a step's GPU options replace those that it inherits"
    if theirs and "--gpus=" in job and (not theirs["tasks"] or "0.gres/gpu" in different):
        return "an inherited --gpus is left to the job"
    reasons = []
    if "--gpu-bind=none" in step and "CUDA" in names:
        reasons.append("--gpu-bind=none shows the step's GPUs")
        different = {name: pair for name, pair in different.items() if not name.endswith("CUDA")}
    if different.get("0.State") == ("COMPLETED", "FAILED") and asked["exit"]:
        reasons.append("a step's state is its worst task's")
        different = different.keys() - {"0.State", "0.ExitCode"}
    return None if different else reasons[0]


def main(recorded, kept=None):
    theirs = [json.loads(line) for line in Path(recorded).read_text().splitlines()]
    if kept and Path(kept).exists():
        ours = [json.loads(line) for line in Path(kept).read_text().splitlines()]
    else:
        ours = list(answers(theirs))
    if kept:
        Path(kept).write_text("".join(json.dumps(answer) + "\n" for answer in ours))
    verdicts = Counter()
    for asked, own in zip(theirs, ours):
        different = differences(asked["answer"], own["answer"])
        verdict = listed_reason(asked, different) if different else "the same"
        verdicts[verdict or "UNLISTED"] += 1
        if not verdict:
            print(f"{asked['seed']}: sbatch {asked['job']}; srun {asked['step']}: {different}")
    for verdict, count in verdicts.most_common():
        print(f"{count:6} {verdict}")
    return 1 if verdicts["UNLISTED"] or not verdicts["the same"] else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
