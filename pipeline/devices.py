"""What torch code needs in order to keep a GPU busy, and to get the same numbers from it as from a CPU.

A GPU works through a queue while Python runs ahead. Reading a value back, indexing with a mask, and an ordinary
upload all wait until that queue is empty. `send` and `on_host` let a step do without them.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar, cast

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_MOST_AXES_KEPT = 2
_Function = TypeVar("_Function", bound=Callable[..., Any])
_UNCOMPILED: dict[Callable[..., Any], Callable[..., Any]] = {}


def send(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor, an array or a list as a tensor on a device, without waiting for the device."""
    import torch

    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor.to(device)
    return _uncompiled(_upload)(tensor, device)


def on_host(tensor: Tensor) -> Tensor:
    """A tensor's values on the CPU, to be read and not changed.

    It does not wait for an entry of a batch, or anything else that `send` gave, if that holds whole numbers or has
    at most two axes: places, times, labels and masks.
    """
    known = None if tensor.is_cpu else _uncompiled(_remembered)(tensor)
    return tensor.cpu() if known is None else known


def chosen(values: Tensor, mask: Tensor) -> Tensor:
    """`values[mask]`, which need not wait to learn its length where `on_host` has the mask."""
    places = on_host(mask).nonzero().T.contiguous()
    return values[send(places, values.device).unbind()]


def alike(change: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """`change(tensor)`, which `on_host` then has as readily as the tensor itself."""
    changed = change(tensor)
    if not tensor.is_cpu and (known := _uncompiled(_remembered)(tensor)) is not None:
        _uncompiled(_remember)(changed, change(known))
    return changed


@contextlib.contextmanager
def precision(tf32: bool = False) -> Iterator[None]:
    """Inside the block, float32 products are exact, or else rounded to TF32 on GPUs that have it.

    Left to itself, torch rounds in convolutions and not in matrix products.
    """
    import torch

    cudnn: Any = torch.backends.cudnn
    mkldnn: Any = torch.backends.mkldnn
    # Since 2.9 torch has two sets of these switches, and refuses to read the older while they disagree. Both are
    # set, since a model or a library may read either.
    on_gpu = [torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn] if hasattr(cudnn, "conv") else []
    on_cpu = [mkldnn.matmul] if on_gpu else []
    newer = [(switch, switch.fp32_precision) for switch in (*on_gpu, *on_cpu)]
    products, convolutions = "highest", True
    with contextlib.suppress(RuntimeError):
        products = torch.get_float32_matmul_precision()
    with contextlib.suppress(RuntimeError):
        convolutions = cudnn.allow_tf32

    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    cudnn.allow_tf32 = tf32
    for switch in on_gpu:
        switch.fp32_precision = "tf32" if tf32 else "ieee"
    for switch in on_cpu:
        switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(products)
        cudnn.allow_tf32 = convolutions
        for switch, value in newer:
            switch.fp32_precision = value


def _uncompiled(function: _Function) -> _Function:
    """torch.compile fails on pinning memory, and would give each use of the host's copies an empty table."""
    import torch

    # `is_compiling` will not do: once the compiler has given up on a caller, it starts afresh on what that calls.
    if "torch._dynamo" in sys.modules and function not in _UNCOMPILED:
        _UNCOMPILED[function] = torch.compiler.disable(function)
    return cast("_Function", _UNCOMPILED.get(function, function))


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    # From ordinary memory, CUDA may wait before it copies.
    source = tensor.contiguous().pin_memory() if device.type == "cuda" else tensor
    sent = source.to(device, non_blocking=True)
    if not tensor.is_floating_point() or tensor.ndim <= _MOST_AXES_KEPT:
        _remember(sent, source)
    return sent


def _remember(tensor: Tensor, values: Tensor) -> None:
    if not tensor.is_inference():  # such a tensor cannot tell that it has been changed
        _host_copies()[tensor] = values, tensor._version


def _remembered(tensor: Tensor) -> Tensor | None:
    """None too if the tensor has been changed in place since."""
    values, version = _host_copies().get(tensor, (None, None))
    return values if values is not None and version == tensor._version else None


@functools.cache
def _host_copies() -> Any:
    from torch.utils.weak import WeakIdKeyDictionary

    return WeakIdKeyDictionary()
