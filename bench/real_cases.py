"""The real models at full size, with their published weights and their data."""

import functools

from contenders import ROOT, output_of
from twins import Case, Twins

NAMES = ["llama", "lora", "resnet", "unet", "fno", "meshnet", "lstm", "pinn"]
TEXT = "/usr/share/common-licenses/GPL-3"


class RealCases:
    def __init__(self, twins: Twins) -> None:
        self.twins = twins
        self.scratch = twins.run.scratch

    def python(self, *arguments: object) -> str:
        return output_of(self.twins.python, "-B", *arguments).strip()

    @functools.cached_property
    def llama_flags(self) -> list[object]:
        tokens = self.scratch / "tokens.npy"
        model = self.python(
            ROOT / "examples/gpt2/prepare.py", "HuggingFaceTB/SmolLM2-135M-Instruct", TEXT, tokens
        )
        return ["--model", model, "--data", tokens, "--context", 128, "--batch-size", 2]

    def resnet(self) -> Case:
        images = self.scratch / "images"
        self.python(ROOT / "bench/peer/make_images.py", images)
        fetch = "import huggingface_hub as hub, sys; print(hub.hf_hub_download(*sys.argv[1:]))"
        model = self.python("-c", fetch, "timm/resnet18.a1_in1k", "model.safetensors")
        flags = ["--data", images, "--width", 64, "--image-size", 224, "--no-augment"]
        return Case("resnet", [*flags, "--batch-size", 16, "--lr", 1e-4], ["--model", model])

    def surrogate(self, name: str, dims: int, size: int, batch_size: int, *flags: object) -> Case:
        file = self.scratch / f"{name}.h5"
        sizes = ["--dims", dims, "--size", size, "--samples", 20 * batch_size]
        self.python(ROOT / "examples/fields/make_fields.py", file, *sizes)
        return Case(name, ["--data", file, "--batch-size", batch_size, "--lr", 0.001, *flags])

    def prepare(self, name: str) -> Case:
        match name:
            case "llama":
                return Case("llama", [*self.llama_flags, "--lr", 5e-5])
            case "lora":
                return Case("llama", [*self.llama_flags, "--lr", 5e-4, "--lora-rank", 8])
            case "resnet":
                return self.resnet()
            case "unet":
                return self.surrogate(name, 3, 32, 4, "--width", 16)
            case "fno":
                return self.surrogate(name, 2, 64, 16, "--width", 32, "--modes", 12)
            case "meshnet":
                return Case(
                    name,
                    ["--width", 64, "--rounds", 6, "--side", 20, "--batch-size", 4, "--lr", 0.001],
                )
            case "poisson":
                flags = ["--width", 64, "--batch-size", 1024, "--lr", 0.001]
                return Case(name, flags, is_by_hand=True)
            case _:
                return Case(
                    "lstm",
                    [
                        "--data",
                        TEXT,
                        "--width",
                        256,
                        "--context",
                        64,
                        "--batch-size",
                        32,
                        "--lr",
                        0.001,
                    ],
                )
