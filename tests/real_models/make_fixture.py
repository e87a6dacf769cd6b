"""Writes tiny/: random models and data, and the twins' losses from each example's first weights.

PYTHONPATH=bench "$(bench/peer/install-libraries)" -B tests/real_models/make_fixture.py
"""

import json
import shutil
import sys

import numpy as np
import torch
from contenders import ROOT, Layout, output_of
from PIL import Image
from tiny_cases import ANSWERS, CASES, STEPS, TINY
from transformers import AutoConfig, AutoModelForCausalLM
from twins import Case, Twins


def save_model(kind, shard_bytes=10**6, **settings):
    sizes = {"vocab_size": 23, "hidden_size": 12, "intermediate_size": 10, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 4}
    config = AutoConfig.for_model(
        kind, **sizes, **heads, max_position_embeddings=64, rms_norm_eps=0.01, **settings
    )
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.7)
    model.bfloat16().save_pretrained(TINY / kind, max_shard_size=shard_bytes)


shutil.rmtree(TINY, ignore_errors=True)
torch.manual_seed(0)
rng = np.random.default_rng(0)
# Llama 3's scaling treats the two frequencies differently.
rope = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 4.0,
    "original_max_position_embeddings": 16,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
save_model("llama", 4000, rope_parameters=rope, pad_token_id=2, tie_word_embeddings=True)
save_model("qwen2", rope_parameters={"rope_type": "linear", "rope_theta": 30.0, "factor": 2.0})
save_model("qwen3", attention_bias=True)
np.save(TINY / "tokens.npy", rng.integers(23, size=200, dtype=np.uint16))
(TINY / "tokens.txt").write_text(" ".join(str(number * number) for number in range(60)) + "\n")
for name, dims, size in [("volumes.h5", 3, 4), ("planes.npz", 2, 7)]:
    output_of(
        sys.executable,
        ROOT / "examples/fields/make_fields.py",
        TINY / name,
        "--dims",
        dims,
        "--size",
        size,
        "--samples",
        5,
    )
for split, count in [("train", 8), ("val", 2)]:
    for number in range(count):
        folder = TINY / "images" / split / "ab"[number % 3 % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(5 + number, 8, 3), dtype=np.uint8)).save(
            folder / f"{number}.png"
        )

twins = Twins(ROOT / "build/release", Layout())
answers = {}
for name, (example, flags) in CASES.items():
    case = Case(example, flags)
    losses = twins.pytorch(case, *twins.start_of(case), "--steps", STEPS).losses
    answers[name] = [round(loss, 7) for loss in losses]
ANSWERS.write_text(json.dumps(answers, indent=2) + "\n")
