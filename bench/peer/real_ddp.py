"""The twin under PyTorch DDP of an example on a real model. It takes that example's flags.

    torchrun --master-addr 127.0.0.1 --nproc-per-node 2 real_ddp.py lstm --init FILE ...

Samples are taken in file order, at a constant rate. Batches are made before the clock starts.
Rank 0 prints one JSON line.
"""

import argparse
import time
from pathlib import Path

import torch
import torch.distributed as dist
from real_tasks import TASKS, Batch, Task
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch_ddp import RANK, WORLD, flops_of, print_report


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    for name in ("data", "init", "model"):
        parser.add_argument(f"--{name}", type=Path)
    for name in ("steps", "batch-size", "threads"):
        parser.add_argument(f"--{name}", type=int, required=True)
    for name in ("context", "lora-rank", "width", "image-size", "modes", "rounds", "side"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--no-augment", action="store_true", help="the twin never augments")
    parser.add_argument("--compile", action="store_true", help="add torch.compile")
    parser.add_argument("--fully-sharded", action="store_true", help="FSDP2 in place of DDP")
    parser.add_argument("--flops", action="store_true", help="count those of a step")
    return parser.parse_args()


def own_part(task: Task, step: int, batch_size: int) -> tuple[Batch, float]:
    """This rank's samples, and what scales its mean loss so that every target weighs the same."""
    is_short = (step + 1) * batch_size > task.samples and task.samples % batch_size
    if batch_size % WORLD or is_short:
        raise SystemExit(
            f"{task.samples} samples give no whole batch for step {step} on {WORLD} ranks"
        )
    first = step * batch_size % task.samples + RANK * batch_size // WORLD
    batch = task.batch(range(first, first + batch_size // WORLD))
    total = torch.tensor(batch[-1].numel())
    dist.all_reduce(total)
    return batch, WORLD * batch[-1].numel() / total.item()


def fully_sharded(model: torch.nn.Module) -> torch.nn.Module:
    """FSDP2, with a unit for each layer of a transformer, as its manual advises."""
    mesh = init_device_mesh("cpu", (WORLD,))
    for module in list(model.modules()):
        if type(module).__name__.endswith("DecoderLayer"):
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def main() -> None:
    args = parse()
    torch.set_num_threads(args.threads)
    dist.init_process_group("gloo")
    task = TASKS[args.task](args)
    if args.fully_sharded:
        net = fully_sharded(task.model.train())
    else:
        net = DistributedDataParallel(task.model.train(), gradient_as_bucket_view=True)
    parameters = [each for each in task.model.parameters() if each.requires_grad]
    if args.compile:
        net = torch.compile(net)
    optimizer = task.optimizer(parameters, args.lr, True)

    losses, seconds = [], []
    for step in range(args.steps):
        (*inputs, targets), weight = own_part(task, step, args.batch_size)
        began = time.perf_counter()
        optimizer.zero_grad()
        loss = weight * task.loss(net(*inputs), targets)
        loss.backward()
        if task.clip_norm:
            torch.nn.utils.clip_grad_norm_(parameters, task.clip_norm)
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - began)

    def last_loss() -> torch.Tensor:
        return task.loss(task.model(*inputs), targets)

    print_report(losses, seconds, lambda: flops_of(task.model, last_loss) if args.flops else 0)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
