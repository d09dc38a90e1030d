#!/usr/bin/env python3
"""Checks XCE against the first NVIDIA GPU of this host, which must be idle.

Run it with XCE's programs on PATH, once as root and once as another user. It starts a cluster of
its own, needs no more of CUDA than the driver, and prints one line for each check.
"""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SETTINGS = """
state_dir = "state"
listen = "127.0.0.1:0"
queue = [
    { name = "low" },
    { name = "high", priority = 1, preempt = "suspend" },
    { name = "strict", gpu_idle_timeout = "4s" },
]
local_worker = { gpus = ["0"], cpus = 4 }
"""
NO_DEVICE = 3
SCRIPT = str(Path(__file__).resolve())


def use_gpu(size, manner):
    """Fills `size` bytes of the GPU, holds them until told to end, and checks them."""
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name, *arguments):
        if status := getattr(cuda, name)(*arguments):
            sys.exit(f"{name} failed with {status}")

    if cuda.cuInit(0):
        sys.exit(NO_DEVICE)
    context, memory, byte = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_ubyte()
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(memory), ctypes.c_size_t(size))
    call("cuMemsetD8_v2", memory, 42, ctypes.c_size_t(size))
    job = os.environ["XCE_JOB_ID"]
    Path(f"holds.{job}").touch()
    while not Path(f"end.{job}").exists():
        if manner == "busy":
            call(
                "cuMemsetD8_v2", ctypes.c_uint64(memory.value + 256), 7, ctypes.c_size_t(size // 2)
            )
            call("cuCtxSynchronize")
        else:
            time.sleep(0.05)
    call("cuMemcpyDtoH_v2", ctypes.byref(byte), memory, ctypes.c_size_t(1))
    sys.exit(0 if byte.value == 42 else "the GPU's memory has changed")


def xcectl(*arguments):
    return json.loads(subprocess.check_output(["xcectl", "--json", *map(str, arguments)]))


def until(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        if time.monotonic() > deadline:
            sys.exit(f"FAILED: gave up waiting, with {xcectl('jobs')} and {xcectl('gpus')}")
        time.sleep(0.1)
    return value


def submit(options, size, manner="idle"):
    """The job sets the variable itself, as many scripts do."""
    program = ["env", "CUDA_VISIBLE_DEVICES=0", sys.executable, SCRIPT, "use", size, manner]
    return xcectl("submit", *options.split(), "--", *program)["id"]


def holding(options, size, manner="idle"):
    job = submit(options, size, manner)
    until(Path(f"holds.{job}").exists)
    until(lambda: (xcectl("gpus")[0]["mem_used"] or 0) >= size)
    return job


def ended(job):
    until(lambda: xcectl("show", job)["ended_at"])
    return xcectl("show", job)


def finish(job):
    Path(f"end.{job}").touch()
    return ended(job)


def checks():
    """Yields each check's name, whether it passed, and what was seen."""
    gpu = until(lambda: xcectl("gpus"))[0]
    yield "detection", gpu["uuid"] and gpu["model"] and gpu["state"] == "free", gpu
    tenth = gpu["mem"] // 10

    way = xcectl("hosts")[0]["gpu_confinement"]
    job = ended(submit("", tenth))
    kept_out = {
        "kernel": job["exit_code"] == NO_DEVICE,
        "watched": job["reason"]["code"] == "gpu_not_granted",
    }
    yield f"a job without a GPU is kept out ({way})", kept_out.get(way), job["reason"]

    neighbour = holding("--gpus 0.5", tenth)
    job = ended(submit("--gpus 0.25", 4 * tenth))
    yield "a share is enforced", job["reason"]["code"] == "out_of_gpu_memory", job["reason"]
    job = finish(neighbour)
    yield "the neighbour lives", job["state"] == "done", job["reason"]

    busy = holding("--gpus 1", tenth, "busy")
    for _ in range(20):
        until(lambda: (xcectl("gpus")[0]["utilisation"] or 0) > 0.2)
        time.sleep(0.1)
    used = finish(busy)["attempts"][0]
    seen = [used[name] for name in ("gpu_utilisation", "gpu_energy", "gpu_peak_mem")]
    yield "use is measured", all(seen) and used["gpu_peak_mem"] >= tenth, seen

    job = ended(submit("--queue strict --gpus 1", tenth))
    yield "an idle job is ended", job["reason"]["code"] == "gpu_idle", job["reason"]

    lender, started = holding("--gpus 1", 2 * tenth), time.monotonic()
    borrower = holding("--queue high --gpus 1", 17 * tenth // 2)
    took = f"{time.monotonic() - started:.1f} s"
    yield "the GPU is lent", finish(borrower)["state"] == "done", took
    job = finish(lender)
    yield (
        "the lender's data is intact",
        (job["state"], job["attempt"]) == ("done", 1),
        job["reason"],
    )


def main():
    if sys.argv[1:2] == ["use"]:
        use_gpu(int(sys.argv[2]), sys.argv[3])
    if sys.argv[1:] == ["check"]:
        failures = 0
        for name, passed, seen in checks():
            print(f"{'ok' if passed else 'FAILED'}: {name}: {seen}", flush=True)
            failures += not passed
        return failures
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "controller.conf").write_text(SETTINGS)
        command = ["xced", "-c", "controller.conf", "--", sys.executable, SCRIPT, "check"]
        return subprocess.call(command, cwd=folder)


if __name__ == "__main__":
    sys.exit(main())
