"""How much memory and disk the machine can spare, and on which device to work."""

import shutil
from pathlib import Path

import psutil
import torch


def choose_device(device: str | torch.device | None = None) -> torch.device:
    if device is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        probe = torch.zeros(1, device=device)
        probe.item()  # the meta device holds no values
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"The device {str(device)!r} is not available: {str(error).splitlines()[0]}") from error


def available_memory(device: torch.device | None = None) -> int:
    if device is not None and device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    # A container's limit is lower than what the kernel reports for the whole machine.
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else "max"
    in_container = [] if text == "max" else [int(text) - psutil.Process().memory_info().rss]
    return min([psutil.virtual_memory().available, *in_container])


def size(nbytes: float) -> str:
    unit, name = next(((u, n) for u, n in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")) if nbytes >= u), (1e3, "kB"))
    return f"{nbytes / unit:.1f} {name}"


def require_memory(nbytes: int, work: str) -> None:
    if nbytes > (free := available_memory()):
        raise MemoryError(f"{work} needs about {size(nbytes)} of memory, and {size(free)} is available")


def require_disk(nbytes: int, folder: Path) -> None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if nbytes > (free := shutil.disk_usage(existing).free):
        raise OSError(f"The run needs about {size(nbytes)} of disk in {existing}, and {size(free)} is free")
