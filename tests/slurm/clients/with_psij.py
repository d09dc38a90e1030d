from pathlib import Path

from psij import Job, JobExecutor, JobSpec, JobState, ResourceSpecV1
from psij.executors.batch.slurm import SlurmExecutorConfig

config = SlurmExecutorConfig(
    work_directory=Path.cwd(), queue_polling_interval=1, initial_queue_polling_delay=1
)
executor = JobExecutor.get_instance("slurm", config=config)


def submit(script, **more):
    job = Job(JobSpec(executable="/bin/sh", arguments=["-c", script], **more))
    executor.submit(job)
    return job


output = Path("ranks").absolute()
two = ResourceSpecV1(process_count=2)
parallel = submit("echo $SLURM_PROCID", launcher="srun", resources=two, stdout_path=output)
failing, endless = submit("exit 3"), submit("sleep 1000")

assert parallel.wait().state == JobState.COMPLETED
assert sorted(output.read_text().split()) == ["0", "1"]
status = failing.wait()
assert (status.state, status.exit_code) == (JobState.FAILED, 3), status
endless.wait(target_states=[JobState.ACTIVE])
assert endless.native_id in executor.list()
endless.cancel()
assert endless.wait().state == JobState.CANCELED
