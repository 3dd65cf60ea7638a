"""A device that computes on the CPU, keeps CUDA's rules, and reports whatever would wait for a GPU.

Importing this changes torch for good, so its tests have a process of their own. It has no streams, pinned memory,
NCCL or compiler, and autocast leaves its tensors as they are: only a real GPU tests those.
"""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("pretend")
torch.pretend.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
DEVICE = torch.device("pretend", 0)
listeners = []
"""Each is called whenever a GPU would be waited for."""

aten = torch.ops.aten
# Their results, or the shapes of those, are known only when the device has got that far.
READ_BACK = {
    *("_local_scalar_dense", "equal", "is_nonzero", "allclose", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors"),
}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# From the documentation of torch.use_deterministic_algorithms.
NOT_DETERMINISTIC = {
    *("avg_pool3d_backward", "_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward"),
    *("adaptive_max_pool2d_backward", "grid_sampler_2d_backward", "grid_sampler_3d_backward", "nll_loss2d_forward"),
    *("upsample_linear1d_backward", "upsample_bicubic2d_backward", "upsample_trilinear3d_backward"),
    *("reflection_pad1d_backward", "reflection_pad3d_backward", "histc", "put_"),
}
FACTORIES = [
    *("empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step", "eye", "eye.m"),
    *("linspace", "logspace", "randperm"),
]


def wait():
    for listener in listeners:
        listener()


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        torch._C._set_conj(tensor, values.is_conj())
        torch._C._set_neg(tensor, values.is_neg())
        tensor.held = values
        return tensor

    def __repr__(self):
        return f"OnDevice({self.held})"

    def __tensor_flatten__(self):  # with these two, a module that moves here swaps its parameters' contents
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return OnDevice(inner["held"])

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return self.detach().cpu().numpy()

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), named=None):
        named = named or {}
        check(operator, arguments, named)
        leaves = torch.device(named.get("device") or DEVICE) != DEVICE and named["device"].type == "cpu"
        plain, plain_named = tree_map_only(OnDevice, lambda tensor: tensor.held, (arguments, named))
        found = operator(*plain, **{**plain_named, **({"device": "cpu"} if named.get("device") else {})})
        if operator is aten.copy_.default:
            return arguments[0]
        if leaves or found is None:
            return found
        found = tree_map_only(torch.Tensor, OnDevice, found)
        return return_and_correct_aliasing(operator, arguments, named, found)


def check(operator, arguments, named):
    name = operator.overloadpacket.__name__
    if name in NOT_DETERMINISTIC and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError(f"{name} does not have a deterministic implementation on CUDA")
    if name == "copy_":
        crosses = isinstance(arguments[0], OnDevice) != isinstance(arguments[1], OnDevice)
        if crosses and not any(arguments[2:]):
            wait()
        return
    if name in READ_BACK or (name == "_to_copy" and (named.get("device") or DEVICE).type == "cpu"):
        wait()
    if name == "repeat_interleave" and named.get("output_size") is None:
        wait()
    tensors = [leaf for leaf in tree_leaves((arguments, named)) if isinstance(leaf, torch.Tensor)]
    if name in INDEXING:
        if not isinstance(arguments[0], OnDevice):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        if any(own.dtype == torch.bool or not isinstance(own, OnDevice) for own in arguments[1] if own is not None):
            wait()
        tensors = [arguments[0], *arguments[2:3]]
    # CUDA takes a single number from the host as an operand, but neither joins it to others nor writes into it.
    is_strict = name in ("cat", "stack")
    on_host = [tensor for tensor in tensors if not isinstance(tensor, OnDevice)]
    writes_to_host = operator._schema.is_mutable and any(tensor is arguments[0] for tensor in on_host)
    if writes_to_host or any(is_strict or tensor.ndim for tensor in on_host):
        raise RuntimeError(f"{name}: Expected all tensors to be on the same device, but found cuda:0 and cpu")


def factory(name):
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(aten, packet), overload or "default")
    return lambda *arguments, **named: OnDevice(operator(*arguments, **{**named, "device": "cpu"}))


def copy_from(source, target, non_blocking=False):
    """`torch.tensor(values, device=...)` and lists of indices go round `__torch_dispatch__`, and arrive here."""
    wait()
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


kernels = torch.library.Library("aten", "IMPL")
for factory_name in FACTORIES:
    kernels.impl(factory_name, factory(factory_name), "PrivateUse1")
kernels.impl("_copy_from", copy_from, "PrivateUse1")
autocast = torch.library.Library("_", "IMPL")
autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
