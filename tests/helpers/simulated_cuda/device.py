"""Tensors that are `cuda:0` to PyTorch's dispatcher, autocast and autograd, but that compute on the CPU.

The device raises CUDA's device and dtype errors, can run out of memory, and counts kernel launches, synchronizations
(`waits`) and uploads by the line of gsvln that caused them. It does not model timing, NCCL or gsplat's kernels.
"""

import sys
import weakref
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
CPU = torch.device("cpu")
INDEXING_OPS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
SYNC_OPS = {aten._local_scalar_dense, aten.nonzero, aten._unique2, aten.masked_select, aten.bincount, aten.equal}
MATMUL_OPS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv}
KERNEL_FREE_OPS = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided}
KERNEL_FREE_OPS |= {aten._unsafe_view, aten.lift_fresh}


class SimulatedGpu:
    """Memory accounting and operation counters."""

    def __init__(self):
        self.used = 0
        self._storages = set()
        self.reset()

    def reset(self, capacity=80 << 30, reported_free=None):
        """Clear the counters. `reported_free` overrides the free memory, as if another process allocated meanwhile."""
        self.kernels = Counter()
        self.waits = Counter()
        self.uploads = Counter()
        self.capacity = capacity
        self.reported_free = reported_free
        self.peak = self.used

    def allocate_storage(self, storage):
        key = storage._cdata
        size = storage.nbytes()
        if key in self._storages:
            return
        if self.used + size > self.capacity:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self._storages.add(key)
        self.used += size
        self.peak = max(self.peak, self.used)
        weakref.finalize(storage, self._release_storage, key, size)

    def _release_storage(self, key, size):
        self._storages.discard(key)
        self.used -= size


GPU = SimulatedGpu()


class CudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, on_host):
        GPU.allocate_storage(on_host.untyped_storage())
        layout = {"strides": on_host.stride(), "storage_offset": on_host.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, on_host.shape, **layout, dtype=on_host.dtype, device=CUDA)
        tensor.on_host = on_host
        return tensor

    def __repr__(self):
        return f"CudaTensor({self.on_host})"

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return self.detach().cpu().numpy()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return SimulatedDispatchMode().__torch_dispatch__(op, types, args, kwargs)


def unwrap_tensors(values):
    return tree_map_only(CudaTensor, lambda tensor: tensor.on_host, values)


def wrap_tensors(values):
    return tree_map_only(torch.Tensor, CudaTensor, values)


def find_calling_line():
    frame = sys._getframe(1)
    while frame and not frame.f_globals.get("__name__", "").startswith("gsvln."):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "elsewhere"


def run_as_tensor_cores(op, args, kwargs, dtype):
    """Round inputs and outputs to `dtype` and accumulate in float32, which is also fast on a CPU without bfloat16."""
    if dtype == torch.bfloat16:
        args, kwargs = tree_map_only(
            torch.Tensor, lambda t: t.to(dtype).float() if t.is_floating_point() else t, (args, kwargs)
        )
    return op(*args, **kwargs).to(dtype)


class SimulatedDispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        reads_gpu = any(isinstance(tensor, CudaTensor) for tensor in tensors)
        target = kwargs.get("device")
        host_args, host_kwargs = unwrap_tensors((args, kwargs))
        if op.overloadpacket is aten.to and isinstance(args[1] if len(args) > 1 else None, torch.device):
            target = args[1]
            host_args = (host_args[0], CPU, *host_args[2:])
        elif target:
            host_kwargs["device"] = CPU
        writes_gpu = target.type == "cuda" if target else reads_gpu
        if not (reads_gpu or writes_gpu):
            return op(*args, **kwargs)
        composite = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
        if composite and op.overloadpacket is not aten.to:
            with self:
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result

        _check_and_count(op, args, kwargs, tensors, writes_gpu)
        with torch.autocast("cpu", enabled=False):
            result = _run_on_host(op, host_args, host_kwargs)
        if op._schema.is_mutable and isinstance(args[0], torch.Tensor) and result is host_args[0]:
            if torch.Tag.inplace_view in op.tags:
                return return_and_correct_aliasing(op, args, kwargs, CudaTensor(result))
            return args[0]
        if op.is_view and reads_gpu and writes_gpu:
            with torch.inference_mode(args[0].is_inference()):
                return wrap_tensors(result)
        return wrap_tensors(result) if writes_gpu else result


def _check_and_count(op, args, kwargs, tensors, writes_gpu):
    packet = op.overloadpacket
    line = find_calling_line()
    on_host = [tensor for tensor in tensors if not isinstance(tensor, CudaTensor) and tensor.ndim]
    if packet in (aten._to_copy, aten.to, aten.copy_):
        from_gpu = isinstance(args[packet is aten.copy_], CudaTensor)
        to_gpu = isinstance(args[0], CudaTensor) if packet is aten.copy_ else writes_gpu
        if from_gpu != to_gpu:
            (GPU.waits if from_gpu else GPU.uploads)[line] += 1
    elif packet in INDEXING_OPS:  # Only the indices may be on the host.
        if not isinstance(args[0], CudaTensor) or any(tensor is value for tensor in on_host for value in args[2:3]):
            raise RuntimeError(f"{line}: expected all tensors to be on the same device ({op})")
        GPU.uploads[line] += len(on_host)
        GPU.waits[line] += sum(index is not None and index.dtype == torch.bool for index in args[1])
    elif on_host or (op._schema.is_mutable and tensors and not isinstance(tensors[0], CudaTensor)):
        raise RuntimeError(f"{line}: expected all tensors to be on the same device ({op})")
    if isinstance(kwargs.get("generator"), torch.Generator):
        raise RuntimeError(f"{line}: expected a CUDA generator ({op})")
    typed = tensors if packet in MATMUL_OPS or packet is aten.native_layer_norm else []
    if len(dtypes := {tensor.dtype for tensor in typed}) > 1:
        raise RuntimeError(f"{line}: expected one dtype, and found {dtypes} ({op})")
    GPU.waits[line] += packet in SYNC_OPS
    GPU.kernels[line] += not (op.is_view or packet in KERNEL_FREE_OPS)


def _run_on_host(op, args, kwargs):
    """Run `op` on the CPU, emulating the mixed-dtype behaviour that only CUDA's kernels have."""
    packet = op.overloadpacket
    if packet in MATMUL_OPS:
        return run_as_tensor_cores(op, args, kwargs, args[0].dtype)
    if packet in (aten._softmax, aten._log_softmax) and args[2]:
        return op(args[0].float(), args[1], False)
    if packet in (aten._softmax_backward_data, aten._log_softmax_backward_data):
        return op(*args[:3], args[0].dtype).to(args[3])
    return op(*args, **kwargs)
