import operator
import os
import time
from pathlib import Path

import submitit


def until(condition):
    while not condition():
        time.sleep(0.2)


def state(job):
    return job.get_info(mode="force").get("State")


class Resumable(submitit.helpers.Checkpointable):
    def __init__(self):
        self.runs = 0

    def __call__(self):
        self.runs += 1
        until(lambda: "SLURM_RESTART_COUNT" in os.environ)
        return self.runs


def wait_for_ever():
    Path("waiting").touch()
    until(lambda: False)


executor = submitit.AutoExecutor("logs", cluster="slurm")
# Its warning comes 90 s before the limit.
executor.update_parameters(timeout_min=2)
resumable = executor.submit(Resumable())
executor.update_parameters(timeout_min=10)

job = executor.submit(operator.add, 2, 3)
assert job.result() == 5
until(lambda: state(job) == "COMPLETED")

elements = executor.map_array(abs, [-1, -2])
assert [element.result() for element in elements] == [1, 2]
until(lambda: all(state(element) == "COMPLETED" for element in elements))

doomed = executor.submit(wait_for_ever)
until(Path("waiting").exists)
doomed.cancel()
until(lambda: state(doomed) == "CANCELLED")

assert resumable.result() == 2
until(lambda: state(resumable) == "COMPLETED")
