"""Compares the look-alikes on PATH with what a real Slurm has answered to `random_jobs.py`.

    differences.py answers.jsonl [OURS.jsonl]

It fails on any difference that docs/slurm.md does not list. The second file keeps our own
answers, and is read in their place if it is there.
"""

import json
import sys
from collections import Counter
from pathlib import Path

from random_jobs import answers


def flatten(answer):
    """Each figure by a name. GPUs are numbered anew on each node, as any may be chosen."""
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


def reason_for_the_job(job, theirs, different):
    """Why the job itself has got something else, after which its step cannot be compared."""
    is_laid_out_otherwise = different.keys() & {"script.JOB_CPUS_PER_NODE", "script.TASKS_PER_NODE"}
    has_free_layout = "-n" in job and "--ntasks-per-node" not in job and "-N1" not in job
    if "--gpus=" in job and different.keys() & {"job.gres/gpu", "script.CUDA"}:
        return "each node gets equally many of --gpus"
    if not theirs and "--gpus-per-task" in job and "-n" not in job:
        return "--gpus-per-task needs no number of tasks"
    if "--cpus-per-gpu" in job and (is_laid_out_otherwise or "runs" in different):
        return "--cpus-per-gpu is rounded up for each task"
    if has_free_layout and is_laid_out_otherwise:
        return "tasks are spread evenly"
    if theirs and has_free_layout and "-c3" in job and "runs" in different:
        return "each task has all of its CPUs"
    return None


def listed_reason(asked, different):
    """An entry of the manual's tables, if the entries cover all of these differences."""
    job, step, theirs = asked["job"], asked["step"], asked["answer"]
    if reason := reason_for_the_job(job, theirs, different):
        return reason
    if "runs" in different:
        return None
    visible = {name for name in different if name.endswith("CUDA")}
    passes_on_gpus = "--gpus" in job or "-per-gpu" in job
    names_gpus = "--gres" in step or "--gpus" in step
    if passes_on_gpus and names_gpus and (not theirs["tasks"] or visible):
        return "a step's GPU options replace those that it inherits"
    if "--gpus=" in job and (not theirs["tasks"] or "0.gres/gpu" in different):
        return "an inherited --gpus is left to the job"

    covered = {}
    if "--gpu-bind=none" in step:
        covered |= dict.fromkeys(visible, "--gpu-bind=none shows the step's GPUs")
    if different.get("0.State") == ("COMPLETED", "FAILED") and asked["exit"]:
        covered |= dict.fromkeys(["0.State", "0.ExitCode"], "a step's state is its worst task's")
    if "--mem=200" in job and "--mem-per-cpu" in step and "0.mem" in different:
        of_job = 200 * int(theirs["rows"]["0"]["NNodes"])
        if different["0.mem"][1] == f"{of_job}M":
            covered["0.mem"] = "a step has at most its job's memory"
    return min(covered.values()) if different.keys() <= covered.keys() else None


def main(recorded, kept=None):
    theirs = [json.loads(line) for line in Path(recorded).read_text().splitlines()]
    if kept and Path(kept).exists():
        ours = [json.loads(line) for line in Path(kept).read_text().splitlines()]
    else:
        ours = list(answers(theirs))
    if kept:
        Path(kept).write_text("".join(json.dumps(answer) + "\n" for answer in ours))
    verdicts = Counter()
    for asked, own in zip(theirs, ours, strict=True):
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
