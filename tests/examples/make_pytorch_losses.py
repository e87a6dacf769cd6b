"""Writes pytorch_losses.json: PyTorch's losses from each example's own seed-0 weights.

Run it again when those weights change, as they do with the generator or an initialiser.
"""

import json
import os
import tempfile
from pathlib import Path

from jobs import PYTORCH_LOSSES, ROOT, WORKLOADS, example, run


def pytorch_losses(workload, scratch):
    start = scratch / "start.safetensors"
    run(example(workload.name), "--steps", 0, "--no-eval", "--save", start, check=True)
    prefix = Path(run(ROOT / "bench/peer/install", check=True).stdout.strip())
    torchrun = [prefix / "bin/torchrun", "--master-addr", "127.0.0.1"]
    peer = [ROOT / "bench/peer/torch_ddp.py", workload.name, "--steps", workload.steps]
    ranks = ["--nproc-per-node", workload.pytorch_ranks()]
    done = run(*torchrun, *ranks, *peer, "--init", start, check=True)
    return [round(loss, 7) for loss in json.loads(done.stdout.splitlines()[-1])["losses"]]


os.environ["GLOO_SOCKET_IFNAME"] = "lo"
with tempfile.TemporaryDirectory() as folder:
    losses = {workload.name: pytorch_losses(workload, Path(folder)) for workload in WORKLOADS}
PYTORCH_LOSSES.write_text(json.dumps(losses, indent=2) + "\n")
