import subprocess
import time
from pathlib import Path

RULES = {
    "succeeds": "echo $SLURM_JOB_ID.$SLURM_STEP_ID > {output}",
    "fails": "exit 1",
    "is_cancelled": "echo $SLURM_JOB_ID > id.new; mv id.new id; sleep 1000",
}


def start(name):
    Path(name).mkdir()
    Path(name, "Snakefile").write_text(f'rule a:\n  output: "a.txt"\n  shell: "{RULES[name]}"\n')
    quick = "--slurm-init-seconds-before-status-checks 1 --seconds-between-status-checks 1"
    return subprocess.Popen(f"snakemake --executor slurm -j1 {quick}".split(), cwd=name)


runs = {name: start(name) for name in RULES}
while not Path("is_cancelled/id").exists():
    assert runs["is_cancelled"].poll() is None
    time.sleep(0.2)
subprocess.check_call(["scancel", Path("is_cancelled/id").read_text().strip()])

assert [run.wait() for run in runs.values()] == [0, 1, 1]
assert Path("succeeds/a.txt").read_text().strip().endswith(".0")
