"""Sets the reports of bench/gpt2/compare side by side, and has transformers load our weights."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers_ddp import batch_flags, batches, loss_of

TOLERANCE = 1e-3


def loss_in_transformers(folder: Path, windows: torch.Tensor) -> float:
    model, problems = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    if any(problems.values()):
        sys.exit(f"transformers does not load all that we saved: {problems}")
    if not AutoTokenizer.from_pretrained(folder).decode(windows[0]):
        sys.exit("transformers finds no tokenizer in what we saved")
    with torch.no_grad():
        return float(loss_of(model, windows))


def agree(label: str, ours: float, theirs: float) -> bool:
    gap = abs(ours - theirs)
    verdict = "" if gap <= TOLERANCE else "  FAILED"
    print(f"{label:32}{ours:10.5f}{theirs:10.5f}{gap:20.1e}{verdict}")
    return not verdict


def main() -> None:
    parser = batch_flags(__doc__)
    parser.add_argument("results", type=Path)
    args = parser.parse_args()
    ours, theirs, tuned = (
        json.loads((args.results / f"{name}.json").read_text())
        for name in ["lockstep", "pytorch", "tuned"]
    )
    first_batch = batches(args.data, args.batch_size, args.context)[0]
    reloaded = loss_in_transformers(args.results / "tuned", first_batch)

    print(f"\n{'loss':32}{'Lockstep':>10}{'PyTorch':>10}{'difference':>20}")
    steps = enumerate(zip(ours["losses"], theirs["losses"], strict=True))
    verdicts = [agree(f"after {step} steps", *pair) for step, pair in steps]
    verdicts.append(agree("our saved weights, first batch", tuned["losses"][0], reloaded))

    print(f"\n{'':32}{'Lockstep':>10}{'PyTorch':>10}{'PyTorch / Lockstep':>20}")
    for label, key in [("median step (ms)", "step_ms"), ("memory a rank (MiB)", "peak_rss_mb")]:
        print(f"{label:32}{ours[key]:10.0f}{theirs[key]:10.0f}{theirs[key] / ours[key]:20.2f}")
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
