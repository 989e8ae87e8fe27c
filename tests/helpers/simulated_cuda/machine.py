"""Patches PyTorch to use the simulated GPU. The patches are irreversible, so they need a separate process."""

import atexit
import ctypes
import threading
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import gsplat
import safetensors.torch
import torch
import torch._dynamo  # It queries devices at import, so it must be imported before the patches.
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from gsvln.preprocess.cameras import Cameras
from gsvln.preprocess.gaussians.backends import gsplat_build
from gsvln.preprocess.gaussians.render import rasterize_splats
from gsvln.preprocess.gaussians.splats import Splats
from gsvln.preprocess.semantics.encoders import clip
from tests.helpers.simulated_cuda.device import (
    CPU,
    CUDA,
    GPU,
    CudaTensor,
    SimulatedDispatchMode,
    find_calling_line,
    run_as_tensor_cores,
    unwrap_tensors,
)

CUDA_RETURN_VALUES = {
    "_lazy_init": None,
    "synchronize": None,
    "empty_cache": None,
    "is_available": True,
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "current_device": 0,
    "memory_reserved": 0,
    "memory_allocated": 0,
    "get_device_name": "simulated GPU",
    "get_device_capability": (9, 0),
    "get_arch_list": ["sm_75", "sm_90"],
}
CUDNN_SETTINGS = set()
"""For each call that cuDNN might have served: its name, and whether TF32 or cuDNN's attention was allowed."""


def install_simulated_gpu():
    torch._C._ensureCUDADeviceGuardSet()
    _patch_cuda_hooks()
    for name, value in CUDA_RETURN_VALUES.items():
        setattr(torch.cuda, name, lambda *_, value=value, **__: value)
    torch.cuda.mem_get_info = lambda *_: (GPU.reported_free or GPU.capacity - GPU.used, GPU.capacity)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch.backends.cudnn.enabled = False
    gsplat_build.load_kernels = lambda: None
    gsplat.rasterization = _rasterize_on_host
    clip.load_file = lambda path, device: {key: t.to(device) for key, t in safetensors.torch.load_file(path).items()}
    run = threading.Thread.run
    threading.Thread.run = lambda thread: (_enable_modes(), run(thread))
    _enable_modes()


def trace_train_step(trainer):
    """Run a training step, and return its counts. They grow with the longest trajectory, not with the batch size."""
    GPU.reset()
    graph = trainer.navigator.graph
    with patch.object(graph, "get_candidates", wraps=graph.get_candidates) as get_candidates:
        trainer.train_step()
    return {"decisions": get_candidates.call_count, "kernels": GPU.kernels.total(), "waits": GPU.waits.total()}


def _enable_modes():
    """Enter the dispatch modes, which are thread-local."""
    torch._C._set_multithreading_enabled(False)
    _SimulatedFunctionMode().__enter__()
    SimulatedDispatchMode().__enter__()


class _SimulatedFunctionMode(TorchFunctionMode):
    """Handles functions that bypass the dispatcher, or that would query the driver to select a kernel."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        on_gpu = bool(args) and isinstance(args[0], CudaTensor)
        if function in (torch.tensor, torch.as_tensor) and torch.device(kwargs.get("device") or CPU).type == "cuda":
            return function(*args, **kwargs | {"device": CPU}).to(CUDA)
        if not on_gpu:
            return function(*args, **kwargs)
        if function is torch.Tensor.new_tensor:
            return torch.tensor(args[1], dtype=args[0].dtype).to(CUDA)
        if function is torch.Tensor.__setitem__ and isinstance(args[2], int | float):
            args = (*args[:2], torch.tensor(args[2], dtype=args[0].dtype))
        if getattr(function, "__name__", "") == "__set__" and function.__self__ is torch._C.TensorBase.data:
            args[0].on_host = args[1].on_host
        if function in (F.scaled_dot_product_attention, torch.conv2d):  # Only frozen models use these.
            if function is not torch.conv2d:
                CUDNN_SETTINGS.add(("attention", torch.backends.cuda.cudnn_sdp_enabled()))
            GPU.kernels[find_calling_line()] += 1
            dtype = torch.bfloat16 if torch.is_autocast_enabled("cuda") else args[0].dtype
            return CudaTensor(run_as_tensor_cores(function, *unwrap_tensors((args, kwargs)), dtype))
        if function in (torch.lstm, torch.gru_cell):
            if function is torch.lstm:
                CUDNN_SETTINGS.add(("lstm", torch.backends.cudnn.allow_tf32))
            GPU.kernels[find_calling_line()] += 3
            return _swap_devices(function(*_swap_devices(args)))
        return function(*args, **kwargs)


class _SwapDevice(torch.autograd.Function):
    """Moves a tensor to the other device without counting the transfer, to emulate a CUDA-only kernel."""

    @staticmethod
    def forward(context, tensor):
        return tensor.on_host.detach() if isinstance(tensor, CudaTensor) else CudaTensor(tensor.detach())

    @staticmethod
    def backward(context, gradient):
        return gradient.on_host if isinstance(gradient, CudaTensor) else CudaTensor(gradient)


def _swap_devices(values):
    return tree_map_only(torch.Tensor, _SwapDevice.apply, values)


def _rasterize_on_host(means, rotations, scales, opacities, colours, views, intrinsics, width, height, **options):
    """Implement `gsplat.rasterization` with the CPU rasterizer."""
    tensors = means, scales, rotations, opacities, colours, views, intrinsics
    assert all(isinstance(tensor, CudaTensor) and tensor.dtype == torch.float32 for tensor in tensors)
    assert options["render_mode"] == "RGB+D"
    assert not torch.is_autocast_enabled("cuda")
    if not len(means):
        raise FloatingPointError("gsplat divides by the number of Gaussians, and dies of SIGFPE")
    GPU.waits["gsplat"] += 1  # gsplat synchronizes to count tile intersections.
    world_from_camera = views.on_host[:, :3, :3].mT
    cameras = Cameras(world_from_camera, intrinsics.on_host[:, 0, 0], width, height)
    position = tuple((-world_from_camera[0] @ views.on_host[0, :3, 3]).tolist())
    images = _swap_devices(rasterize_splats(Splats(*_swap_devices(tensors[:5])), replace(cameras, position_m=position)))
    return images[..., :-1], images[..., -1:], {}


_HAS_CONTEXT = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int8)(lambda *_: True)
_METHODS = (ctypes.c_void_p * 80)()
# Offsets in the virtual table of torch's CUDAHooks, from 2.14 to 2.16.
_HEADER = 2
_HAS_CONTEXT_SLOT = 4


def _patch_cuda_hooks():
    """Make `CUDAHooks::hasPrimaryContext` return true. Autograd calls it, and it throws without a driver."""
    get_hooks = ctypes.CDLL(Path(torch.__path__[0], "lib", "libtorch_cpu.so"))._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks = get_hooks()
    header = _HEADER * ctypes.sizeof(ctypes.c_void_p)
    ctypes.memmove(_METHODS, hooks[0] - header, ctypes.sizeof(_METHODS))
    _METHODS[_HEADER + _HAS_CONTEXT_SLOT] = ctypes.cast(_HAS_CONTEXT, ctypes.c_void_p)
    atexit.register(hooks.__setitem__, 0, hooks[0])
    hooks[0] = ctypes.addressof(_METHODS) + header
