"""What examples/gpt2 does, with transformers under PyTorch DDP. Rank 0 prints one JSON line."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch_ddp import RANK, WORLD, print_report
from transformers import GPT2Config, GPT2LMHeadModel


def batch_flags(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--context", type=int, required=True)
    return parser


def batches(data: Path, batch_size: int, context: int) -> torch.Tensor:
    """The whole batches of an epoch, as [steps, batch_size, context + 1]."""
    windows = torch.from_numpy(np.load(data).astype(np.int64)).view(-1)
    windows = windows.unfold(0, context + 1, context)
    steps = (len(windows) - max(len(windows) // 10, 1)) // batch_size
    return windows[: steps * batch_size].view(steps, batch_size, context + 1)


def loss_of(model: torch.nn.Module, windows: torch.Tensor) -> torch.Tensor:
    logits = model(windows[:, :-1], use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def fine_tune(
    model: torch.nn.Module, parts: torch.Tensor, lr: float
) -> tuple[list[float], list[float]]:
    """Returns each step's loss and seconds."""
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=0.01, fused=True)
    losses, seconds = [], []
    for windows in parts:
        began = time.perf_counter()
        optimizer.zero_grad()
        loss = loss_of(model, windows)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - began)
    return losses, seconds


def load_tuned(folder: Path) -> torch.nn.Module:
    config = GPT2Config.from_pretrained(folder, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    if config.activation_function == "gelu_new":
        config.activation_function = "gelu_pytorch_tanh"  # The same function, as one kernel.
    return GPT2LMHeadModel.from_pretrained(folder, config=config, dtype=torch.float32).train()


def main() -> None:
    parser = batch_flags(__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    args = parser.parse_args()
    epoch = batches(args.data, args.batch_size, args.context)
    if args.batch_size % WORLD or args.steps > len(epoch):
        parser.error(f"it takes at most {len(epoch)} steps, of batches that divide by {WORLD}")

    dist.init_process_group("gloo")
    model = DistributedDataParallel(load_tuned(args.model), gradient_as_bucket_view=True)
    print_report(*fine_tune(model, epoch[: args.steps].chunk(WORLD, dim=1)[RANK], args.lr))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
