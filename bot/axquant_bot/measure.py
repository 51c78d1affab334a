"""Load a saved checkpoint as a user would, and measure it. `python -m` runs this in a process of its own."""

import gc
import json
import platform
import re
import resource
import sys
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

import axquant_hf

from .results import Measurement

WINDOW = 2048
NEW_TOKENS = 64
_PROMPT = "The history of the city begins with a small harbour on the river."


def measure(folder: str, format: str, base: str, revision: str | None, text: str, windows: int | None) -> Measurement:
    device = axquant_hf.choose_device()
    ids = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)(_PROMPT, return_tensors="pt").input_ids
    # Decoding goes first, so that the peak is that of a user's process and not of the scoring.
    speed, logits = _decode(folder, ids.to(device))
    peak = _peak_memory(device)
    release_memory()
    mlx_kl = _mlx_kl(folder, ids, logits) if format == "affine" else None
    score = axquant_hf.evaluate(folder, base, text, window=WINDOW, windows=windows, base_revision=revision)
    libraries = ["torch", "transformers", *["mlx-lm"] * (mlx_kl is not None)]
    return Measurement(
        perplexity=score.ppl,
        base_perplexity=score.base_ppl,
        kl=score.kl,
        top1=score.top1,
        window=score.window,
        windows=score.windows,
        tokens_per_second=speed,
        peak_memory_bytes=peak,
        device=_device_name(device),
        mlx_kl=mlx_kl,
        versions={"axquant-hf": axquant_hf.__version__, **{name: version(name) for name in libraries}},
    )


def release_memory() -> None:
    gc.collect()
    if torch.accelerator.is_available():
        torch.accelerator.empty_cache()


@torch.no_grad()
def _decode(folder: str, ids: Tensor) -> tuple[float, Tensor]:
    """Greedy tokens per second at batch 1, and the prompt's logits."""
    ours = axquant_hf.AXQuantConfig()  # or an installed auto-round would open its own format
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=ours, device_map=ids.device)
    for count in (4, NEW_TOKENS):  # the first round compiles the kernels
        start = time.perf_counter()
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        out = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths).cpu()
        speed = (out.shape[1] - ids.shape[1]) / (time.perf_counter() - start)
    return speed, model(ids).logits[0].float().cpu()


def _mlx_kl(folder: str, ids: Tensor, logits: Tensor) -> float | None:
    """How far mlx-lm's prediction is from Transformers', or `None` if mlx-lm lacks the architecture."""
    import mlx.core as mx
    from mlx_lm.utils import MODEL_REMAPPING, load

    kind = json.loads(Path(folder, "config.json").read_bytes())["model_type"]
    if find_spec(f"mlx_lm.models.{MODEL_REMAPPING.get(kind, kind)}") is None:
        return None
    theirs: Any = load(folder)[0](mx.array(ids.tolist()))[0].astype(mx.float32).tolist()
    p, q = logits.log_softmax(-1), torch.tensor(theirs).log_softmax(-1)
    return (p.exp() * (p - q)).sum(-1).mean().item()


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if sys.platform == "linux":  # there, `ru_maxrss` starts from the parent's
        return 1024 * int(_proc_field("self/status", "VmHWM").split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = (
        sys.platform == "linux" and _proc_field("cpuinfo", "model name")
    ) or f"{platform.system()} {platform.machine()}"
    threads = torch.get_num_threads()
    return f"{name}, {threads} thread{'s' * (threads > 1)}" if device.type == "cpu" else f"{name}, {device.type}"


def _proc_field(file: str, name: str) -> str:
    found = re.search(rf"^{name}\s*:\s*(.*)", Path("/proc", file).read_text(), re.MULTILINE)
    return found[1] if found else ""


if __name__ == "__main__":
    disable_progress_bar()
    Path(sys.argv[1]).write_text(measure(**json.loads(sys.argv[2])).model_dump_json(), encoding="utf-8")
