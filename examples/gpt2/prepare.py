#!/usr/bin/env python3
"""Fetches a language model, turns a text into its token ids, and prints the model's folder.

It needs: pip install huggingface_hub numpy 'tokenizers<1'
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from tokenizers import Tokenizer

OPTIONAL = ["tokenizer_config.json", "generation_config.json", "chat_template.jinja"]


def fetch_if_present(model: str, name: str) -> bool:
    try:
        hf_hub_download(model, name)
    except EntryNotFoundError:
        return False
    return True


def folder_of(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    folder = Path(hf_hub_download(model, "config.json")).parent
    hf_hub_download(model, "tokenizer.json")
    for name in OPTIONAL:
        fetch_if_present(model, name)
    if not fetch_if_present(model, "model.safetensors"):
        index = Path(hf_hub_download(model, "model.safetensors.index.json"))
        for name in set(json.loads(index.read_bytes())["weight_map"].values()):
            hf_hub_download(model, name)
    return folder


def pieces(text: Path) -> Iterator[str]:
    """Tokenising takes 100 times a text's memory. No token runs from a word into white space."""
    spaces = ""
    with text.open(encoding="utf-8", newline="") as file:
        while lines := file.readlines(1 << 20):
            piece = spaces + "".join(lines)
            words = piece.rstrip()
            spaces = piece[len(words) :]
            yield words
    yield spaces


def prepare(model: str, text: Path, tokens: Path) -> Path:
    if tokens.suffix != ".npy":
        raise ValueError(f"{tokens}: the name of the file to write must end in .npy")
    if not text.is_file():
        raise ValueError(f"{text}: there is no such file")
    folder = folder_of(model)
    tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    dtype = np.min_scalar_type(tokenizer.get_vocab_size())
    encodings = (tokenizer.encode(piece, add_special_tokens=False) for piece in pieces(text))
    ids = np.concatenate([np.array(encoding.ids, dtype) for encoding in encodings])
    np.save(tokens, ids)
    print(f"{tokens}: {len(ids)} tokens", file=sys.stderr)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the hub, as distilbert/distilgpt2, or a folder")
    parser.add_argument("text", type=Path, help="a UTF-8 text")
    parser.add_argument("tokens", type=Path, help="the npy file to write")
    args = parser.parse_args()
    try:
        print(prepare(args.model, args.text, args.tokens))
    except UnicodeDecodeError as error:
        sys.exit(f"{args.text}: it is not UTF-8: {error.reason}")
    except (OSError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
