import subprocess
import time

import parsl
from parsl.executors import HighThroughputExecutor
from parsl.launchers import SrunLauncher
from parsl.providers import SlurmProvider


@parsl.python_app
def job_id():
    import os

    return os.environ["SLURM_JOB_ID"]


if __name__ == "__main__":
    provider = SlurmProvider(launcher=SrunLauncher(), cmd_timeout=60)
    executor = HighThroughputExecutor(
        address="127.0.0.1", max_workers_per_node=1, provider=provider
    )
    with parsl.load(parsl.Config(executors=[executor], strategy_period=1)):
        ran_in = job_id().result()
        assert [status.state.name for status in provider.status([ran_in])] == ["RUNNING"]
    while subprocess.check_output(["squeue", "--noheader"]):
        time.sleep(0.2)
