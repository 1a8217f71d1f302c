"""Which device a model runs on, and how."""

from typing import TypeVar

import torch

from baguan.models.speed import Speed, accelerate
from baguan.storage.errors import BaguanError
from baguan.tasks.core.settings import Runtime

Model = TypeVar("Model", bound=torch.nn.Module)


def choose_device(runtime: Runtime) -> torch.device:
    if runtime.device == "cuda" and not torch.cuda.is_available():
        raise BaguanError("`runtime.device` is cuda, but PyTorch sees no GPU. Set it to auto or cpu.")
    return torch.device("cuda" if runtime.device != "cpu" and torch.cuda.is_available() else "cpu")


def spare_bytes(runtime: Runtime) -> float:
    """What a task may keep on its device beside its work: half of a GPU's free memory, or of `memory_gb`."""
    device = choose_device(runtime)
    return (torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else runtime.memory_gb * 1e9) / 2


def peak_gpu_bytes(runtime: Runtime) -> int:
    """Of this process; 0 on a CPU."""
    return torch.cuda.max_memory_allocated() if choose_device(runtime).type == "cuda" else 0


def on_device(model: Model, runtime: Runtime, device: torch.device | None = None) -> Model:
    """Moved to the device, and made as fast and lean as the runtime settings ask."""
    device = device or choose_device(runtime)
    gpu = device.type == "cuda"
    bfloat16 = gpu and torch.cuda.is_bf16_supported(False) if runtime.bfloat16 == "auto" else runtime.bfloat16
    accelerate(model, Speed(bfloat16, runtime.recompute, gpu if runtime.compile == "auto" else runtime.compile))
    return model.to(device)
