"""Writes tiny/: a random GPT-2, token ids, and what transformers makes of them in a few steps.

PYTHONPATH=bench/peer:bench/gpt2 "$(bench/peer/install-libraries)" -B tests/gpt2/make_fixture.py
"""

import json
from pathlib import Path

import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel
from transformers_ddp import batches, fine_tune, loss_of

TINY = Path(__file__).parent / "tiny"
SETTINGS = {"batch-size": 4, "context": 8, "steps": 5, "lr": 0.01}

torch.manual_seed(2)
# No size or setting is the default, and no two sizes are alike.
sizes = {"vocab_size": 23, "n_positions": 10, "n_embd": 12, "n_head": 3, "n_inner": 20}
config = GPT2Config(n_layer=2, layer_norm_epsilon=0.01, bos_token_id=0, eos_token_id=0, **sizes)
model = GPT2LMHeadModel(config).eval()
for parameter in model.parameters():
    torch.nn.init.normal_(parameter, std=0.7)
model.save_pretrained(TINY)
np.save(TINY / "tokens.npy", torch.randint(23, [200]).numpy().astype(np.uint16))

epoch = batches(TINY / "tokens.npy", SETTINGS["batch-size"], SETTINGS["context"])
with_exact_gelu = GPT2LMHeadModel.from_pretrained(TINY, activation_function="gelu")
answers = {
    "flags": SETTINGS,
    "losses": fine_tune(model, epoch[: SETTINGS["steps"]], SETTINGS["lr"])[0],
    "first_loss_when_tuned": loss_of(model, epoch[0]).item(),
    "first_loss_with_exact_gelu": loss_of(with_exact_gelu, epoch[0]).item(),
}
(TINY / "answers.json").write_text(json.dumps(answers, indent=2) + "\n")
