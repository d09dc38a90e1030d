"""The look-alikes of Slurm's commands."""

from __future__ import annotations

from cluster import CPUS
from interface import PRINT_RANK, Filter, Interface, Job, run

ACCOUNTING = "JobID,User,Elapsed,TotalCPU,ReqMem,MaxRSS"


def sbatch(*options: str) -> int:
    return int(run("sbatch", "--parsable", "--output=/dev/null", *options, "--wrap=true"))


def commas(ids: list[int]) -> str:
    return ",".join(map(str, ids))


class Slurm(Interface):
    def submit(self, jobs: list[Job]) -> list[int]:
        return [
            sbatch(f"-J{it.name}", f"-c{it.cpus}", f"--mem={it.mebibytes}", f"-t{it.minutes}")
            for it in jobs
        ]

    def array(self, size: int) -> int:
        return sbatch(f"--array=1-{size}", "--wait")

    def graph(self, steps: list[list[int]]) -> int:
        ids: list[int] = []
        for step, after in enumerate(steps):
            options = ["-dafterok:" + ":".join(str(ids[it]) for it in after)] if after else []
            wait = ["--wait"] if step == len(steps) - 1 else []
            ids.append(sbatch(f"-Jstep{step}", *options, *wait))
        return ids[0]

    def tasks(self, id: int) -> list[str]:
        return run("srun", f"--jobid={id}", f"--ntasks-per-node={CPUS}", *PRINT_RANK).split()

    def jobs(self, filter: Filter) -> list[str]:
        spelling = {"id": "--jobs", "name": "--name", "state": "--state"}
        words = [f"{spelling[key]}={value}" for key, value in filter.items() if key in spelling]
        command = ["sacct", "-nX", "-Snow-1day"] if "all" in filter else ["squeue", "-hr"]
        width = ["--parsable2"] if "all" in filter else []
        lines = run(*command, *width, *words).replace("|", " ").splitlines()
        return [line.split(maxsplit=1)[0] for line in lines]

    def show(self, id: int) -> str:
        return run("scontrol", "show", "job", id)

    def why(self, id: int) -> str:
        return run("squeue", "--start", "--noheader", "--jobs", id)

    def peak_mem(self, id: int) -> float:
        return float(run("seff", id).split("Memory Utilized:")[1].split("MB")[0]) * 2**20

    def control(self, verb: str, ids: list[int]) -> None:
        run("scontrol", verb, commas(ids))

    def update(self, ids: list[int], minutes: int) -> None:
        run("scontrol", "update", f"JobId={commas(ids)}", f"TimeLimit={minutes}")

    def cancel(self, name: str) -> None:
        run("scancel", "--name", name)

    def usage(self, by: str) -> list[int]:
        if by != "job":
            raise NotImplementedError
        return [1] * run("sacct", "-nP", "-Snow-1day", "-o", ACCOUNTING).count(".batch|")

    def names(self, subject: str) -> list[str]:
        shape = ["--Node", "-o%N %t %C"] if subject == "hosts" else ["-o%R %F %C"]
        lines = run("sinfo", "--noheader", *shape).splitlines()
        return list({line.split()[0] for line in lines})
