"""The Fourier neural operator."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, pad


class SpectralConvolution(nn.Module):
    """Mixes the channels of each low wavenumber by a matrix of its own. Takes `(batch, *grid, channel)`."""

    def __init__(self, width: int, modes: Sequence[int]) -> None:
        super().__init__()
        self.modes = tuple(modes)
        # Wavenumbers run from 1 - m to m - 1, but from 0 on the last axis, since the field is real.
        shape = [*(2 * m - 1 for m in modes[:-1]), modes[-1]]
        # Pairs of reals, because safetensors, gloo and loss scaling do not all take complex numbers.
        self.weight = nn.Parameter(torch.randn(*shape, width, width, 2) / (width * math.sqrt(2)))

    def forward(self, fields: Tensor) -> Tensor:
        grid, dims = fields.shape[1:-1], tuple(range(1, fields.ndim - 1))
        # A coarser grid holds fewer modes. Its Nyquist mode is left out, as it has no phase.
        kept = [min(m, (n + 1) // 2) for m, n in zip(self.modes, grid, strict=True)]
        with torch.autocast(fields.device.type, enabled=False):
            weight = torch.view_as_complex(self.weight)[..., : kept[-1], :, :]
            spectrum = torch.fft.rfft(fields.to(self.weight.dtype), dim=dims[-1]).narrow(dims[-1], 0, kept[-1])
            places = [torch.arange(1 - m, m, device=fields.device) % n for m, n in zip(kept, grid, strict=True)]
            for axis, dim in enumerate(dims[:-1]):  # axis by axis, so that dropped modes are transformed no further
                spectrum = torch.fft.fft(spectrum, dim=dim).index_select(dim, places[axis])
                weight = weight.narrow(axis, self.modes[axis] - kept[axis], 2 * kept[axis] - 1)
            spectrum = (spectrum.movedim(0, -2).contiguous() @ weight).movedim(-2, 0)
            for axis, dim in enumerate(dims[:-1]):
                whole = spectrum.new_zeros(*spectrum.shape[:dim], grid[axis], *spectrum.shape[dim + 1 :])
                spectrum = torch.fft.ifft(whole.index_copy(dim, places[axis], spectrum), dim=dim)
            # The mean of a real field is real. A CPU ignores its imaginary part, but cuFFT may make stripes of it.
            mean, waves = spectrum.tensor_split([1], dims[-1])
            spectrum = torch.cat([torch.complex(mean.real, torch.zeros_like(mean.real)), waves], dims[-1])
            mixed: Tensor = torch.fft.irfft(spectrum, grid[-1], dim=dims[-1])
        return mixed


class FourierOperator(nn.Module):
    """Lifts each point, applies layers of a spectral and a pointwise map, and projects each point back.

    Along an axis that is not periodic, points also know their place, and a margin keeps opposite walls apart.
    """

    def __init__(
        self,
        given: int,
        wanted: int,
        grid: Sequence[int],
        modes: Sequence[int],
        width: int,
        depth: int,
        periodic: bool | Sequence[bool],
    ) -> None:
        super().__init__()
        self.periodic = [periodic] * len(grid) if isinstance(periodic, bool) else list(periodic)
        # Modes that the training grid lacks would stay random, and come into play on a finer one.
        modes = [min(m, (n + margin + 1) // 2) for m, n, margin in zip(modes, grid, self._margins(grid), strict=True)]
        self.lift = nn.Linear(given + self.periodic.count(False), width)
        self.spectral = nn.ModuleList(SpectralConvolution(width, modes) for _ in range(depth))
        self.pointwise = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.project = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, wanted))

    def forward(self, fields: Tensor) -> Tensor:
        grid, state = fields.shape[2:], fields.movedim(1, -1)
        if not all(self.periodic):
            centres = [(2 * torch.arange(n, device=state.device, dtype=state.dtype) + 1) / n - 1 for n in grid]
            along = zip(torch.meshgrid(*centres, indexing="ij"), self.periodic, strict=True)
            places = torch.stack([place for place, wraps in along if not wraps], dim=-1)
            state = torch.cat([state, places.expand(state.shape[0], *places.shape)], dim=-1)
        state = pad(self.lift(state), [0, 0, *(side for n in reversed(self._margins(grid)) for side in (0, n))])
        for spectral, pointwise in zip(self.spectral, self.pointwise, strict=True):
            state = gelu(spectral(state) + pointwise(state))
        projected: Tensor = self.project(state[(slice(None), *map(slice, grid))])
        return projected.movedim(-1, 1)

    def _margins(self, grid: Sequence[int]) -> list[int]:
        """A share of the domain rather than a count of cells, so that a mode is the same wave on every grid."""
        return [0 if wraps else round(length / 4) for length, wraps in zip(grid, self.periodic, strict=True)]
