import subprocess
import sys
from pathlib import Path

APPLICATION = """
import os
from pathlib import Path

import hydra


@hydra.main(version_base=None)
def main(settings):
    names = ("SLURM_PROCID", "SLURMD_NODENAME", "CUDA_VISIBLE_DEVICES")
    rank, node, gpus = (os.environ[name] for name in names)
    Path(f"result-{settings.x}-{rank}").write_text(f"{10 // settings.x} {node} {gpus}")


main()
"""
LAUNCHER = ["nodes=2", "tasks_per_node=1", "gpus_per_node=2", "cpus_per_task=2", "mem_gb=1"]


def sweep(values):
    options = ["hydra/launcher=submitit_slurm", *(f"hydra.launcher.{it}" for it in LAUNCHER)]
    command = [sys.executable, "application.py", "--multirun", f"+x={values}", *options]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False)


Path("application.py").write_text(APPLICATION)
ran = sweep("2,5")
assert ran.returncode == 0, ran.stderr
results = [path.read_text() for path in sorted(Path().glob("result-*"))]
assert results == ["5 n1 0,1", "5 n2 0,1", "2 n1 0,1", "2 n2 0,1"], results

ran = sweep("0")
assert ran.returncode != 0 and "ZeroDivisionError" in ran.stderr, ran.stderr
