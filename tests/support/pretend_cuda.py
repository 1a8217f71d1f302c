"""CUDA's rules about devices, on a CPU. The numbers are the CPU's, and each storage is tagged with where it would
be.

It raises where CUDA would: when a kernel mixes devices, and when a GPU's tensor is read as NumPy.
"""

import contextlib
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

GPU, MEMORY = torch.device("cuda"), 80 * 10**9
# The shape of each tensor that was copied to the GPU.
uploads = []


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def is_on_gpu(tensor):
    return getattr(_storage(tensor), "on_gpu", False)


def _tensors_in(values):
    groups = (one if isinstance(one, list | tuple) else [one] for one in values)
    return [one for group in groups for one in group if isinstance(one, Tensor)]


def _placed(result, on_gpu):
    for tensor in _tensors_in([result]):
        _storage(tensor).on_gpu = on_gpu
    return result


class _Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        operands = _tensors_in([*args, *(kwargs or {}).values()])
        result, name = kernel(*args, **kwargs or {}), kernel.overloadpacket.__name__
        if name == "copy_" or not any(map(is_on_gpu, operands)):
            return result
        if name.strip("_") in ("index", "index_put", "index_put_impl"):
            strays = [one for one in (args[0], *args[2:3]) if one.ndim]  # The indices may be the host's.
        else:
            strays = [one for one in operands if one.ndim]
        # A backward pass makes its zeros on the true device.
        if not all(map(is_on_gpu, strays)) and torch._C._current_graph_task_id() == -1:
            raise RuntimeError(f"{name} expected all tensors to be on the same device")
        return _placed(result, True)


class _Interface(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "__get__" and is_on_gpu(args[0]):
            answers = {"device": GPU, "is_cuda": True, "is_cpu": False}
            if (attribute := getattr(function.__self__, "__name__", "")) in answers:
                return answers[attribute]
        if name in ("numpy", "__array__") and is_on_gpu(args[0]):
            raise TypeError("can't convert a cuda tensor to numpy")
        if name in ("to", "cpu"):
            return self._to(args[0], *(args[1:] if name == "to" else ["cpu"]), **kwargs)
        if str(kwargs.get("device")).startswith("cuda") and name != "_parse_to":
            return _placed(function(*args, **kwargs | {"device": "cpu"}), True)
        return function(*args, **{key: value for key, value in kwargs.items() if key != "pin_memory"})

    @staticmethod
    def _to(tensor, *args, copy=False, **kwargs):
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        like_gpu = any(isinstance(one, Tensor) and is_on_gpu(one) for one in args)
        wanted = is_on_gpu(tensor) if device is None else like_gpu or device.type == "cuda"
        moves = wanted != is_on_gpu(tensor)
        uploads.extend([tuple(tensor.shape)] * (moves and wanted))
        return _placed(tensor.to(dtype or tensor.dtype, copy=copy or moves), wanted)


_ANSWERS = {
    "is_available": True,
    "is_bf16_supported": True,
    "device_count": 1,
    "get_device_name": "a pretended GPU",
    "get_device_properties": SimpleNamespace(total_memory=MEMORY),
    "mem_get_info": (MEMORY, MEMORY),
    "max_memory_allocated": 1,
    "Stream": mock.Mock(),
    **dict.fromkeys(["device", "stream"], contextlib.nullcontext()),
    **dict.fromkeys(["current_stream", "synchronize", "reset_peak_memory_stats"]),
}


def _for_baguan(answer, true_function):
    """PyTorch itself must go on knowing that there is no GPU."""

    def function(*args, **kwargs):
        ours = sys._getframe(1).f_globals["__name__"].startswith("baguan.")
        return answer if ours else true_function(*args, **kwargs)

    return function


@contextlib.contextmanager
def pretended_gpu():
    run, autocast = threading.Thread.run, torch.autocast

    def run_under_rules(thread):
        """Modes are a thread's own. The threads that decode fields use no tensors, and outlive this block."""
        with contextlib.ExitStack() as stack:
            for mode in () if thread.name.startswith("fields") else (_Interface, _Kernels):
                stack.enter_context(mode())
            run(thread)

    answers = {name: _for_baguan(answer, getattr(torch.cuda, name)) for name, answer in _ANSWERS.items()}
    uploads.clear()
    with (
        mock.patch.multiple(torch.cuda, **answers),
        mock.patch.object(torch, "autocast", lambda _, *args, **kwargs: autocast("cpu", *args, **kwargs)),
        mock.patch.object(Tensor, "record_stream", lambda *_: None),
        mock.patch.object(threading.Thread, "run", run_under_rules),
        _Interface(),
        _Kernels(),
    ):
        yield
