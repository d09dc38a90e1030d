import subprocess
import time

from dask_jobqueue import SLURMCluster
from distributed import Client

if __name__ == "__main__":
    options = {"host": "127.0.0.1", "dashboard_address": None}
    cluster = SLURMCluster(
        cores=1,
        memory="1GB",
        scheduler_options=options,
        worker_extra_args=["--host", "127.0.0.1", "--no-dashboard"],
    )
    with cluster, Client(cluster) as client:
        cluster.scale(jobs=1)
        client.wait_for_workers(1)
        assert client.submit(abs, -5).result() == 5
    while subprocess.check_output(["squeue", "--noheader"]):
        time.sleep(0.2)
