"""Each example on a real model, at a tiny size. The flags suit its twin in bench/peer too."""

from pathlib import Path

TINY = Path(__file__).parent / "tiny"
ANSWERS = TINY / "answers.json"
STEPS = 4


def flags_of(text, **paths):
    return [
        *text.split(),
        *(word for name, path in paths.items() for word in (f"--{name}", TINY / path)),
    ]


def llama(model, more=""):
    return "llama", flags_of(
        f"--context 8 --batch-size 4 --lr 0.01 {more}", model=model, data="tokens.npy"
    )


# By name: the example and its flags.
CASES = {
    "llama": llama("llama"),
    "lora": llama("llama", "--lora-rank 2"),
    "qwen2": llama("qwen2"),
    "qwen3": llama("qwen3"),
    "resnet": (
        "resnet",
        flags_of(
            "--width 16 --image-size 48 --no-augment --batch-size 8 --lr 0.001", data="images"
        ),
    ),
    "unet": ("unet", flags_of("--width 4 --batch-size 2 --lr 0.01", data="volumes.h5")),
    "fno": ("fno", flags_of("--width 4 --modes 2 --batch-size 2 --lr 0.01", data="planes.npz")),
    "meshnet": ("meshnet", flags_of("--width 8 --rounds 2 --side 3 --batch-size 4 --lr 0.01")),
    "lstm": ("lstm", flags_of("--width 8 --context 6 --batch-size 4 --lr 0.01", data="tokens.txt")),
}
