"""Fits a small network with DistributedDataParallel over gloo, from its checkpoint if it has one.

    torchrun train.py [STEPS]

Each step's batch is the same however many ranks share it, so a run that is resized ends with the
same loss as one that is not.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

BATCH = 240
CHECKPOINT_EVERY = 100
FOLDER = Path(os.environ["XCE_CHECKPOINT_DIR"])


def batch(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    points = torch.rand(BATCH, 2, generator=torch.Generator().manual_seed(step)) * 4 - 2
    return points, torch.sin(points[:, :1]) * points[:, 1:]


def save(state: dict[str, object]) -> None:
    draft = FOLDER / f"draft.{os.environ['XCE_MEMBER']}"
    torch.save(state, draft)
    draft.replace(FOLDER / "model.pt")


def main() -> None:
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 6000
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

    # Only one reads it, so that all agree even if a leaver is still saving.
    FOLDER.mkdir(exist_ok=True)
    has_saved = rank == 0 and (FOLDER / "model.pt").exists()
    saved = [torch.load(FOLDER / "model.pt") if has_saved else None]
    dist.broadcast_object_list(saved)
    done = 0
    if state := saved[0]:
        done = state["step"]
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    if rank == 0:
        print(f"training on {size} from step {done}", flush=True)

    parallel = DistributedDataParallel(model)
    for step in range(done + 1, steps + 1):
        points, heights = (whole[rank::size] for whole in batch(step))
        optimizer.zero_grad()
        # The gradients are averaged over the ranks, whose shares need not be equal.
        ((parallel(points) - heights).square().sum() * size / BATCH).backward()
        optimizer.step()
        if rank == 0 and step % CHECKPOINT_EVERY == 0:
            save({"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()})
            print(f"saved step {step} on {size}", flush=True)

    if rank == 0:
        points, heights = batch(0)
        loss = (model(points) - heights).square().mean().item()
        print(f"finished step {steps} with loss {loss:.6f}", flush=True)
        (FOLDER / "finished").touch()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
