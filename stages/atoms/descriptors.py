"""Descriptors: how a model sees an atom's surroundings. Describing one does not import torch.

Fields have DeePMD's names and defaults. `rcut` and `sel` belong to the neighbour list, which `neighbors` names.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from pipeline import Component, ConfigError, Spec, suggest
from stages.atoms.neighbors import Neighborhood

if TYPE_CHECKING:
    import torch

Activation = Literal["tanh", "gelu", "gelu_tf", "relu", "relu6", "softplus", "sigmoid", "silu"]


def type_numbers(names: Sequence[str], spec: Spec, field: str) -> list[int]:
    type_map = list(spec.extras["type_map"])
    for name in names:
        if name not in type_map:
            raise ConfigError(
                f"the data has no element '{name}'", hint=suggest(name, type_map, "elements"), field=field
            )
    return [type_map.index(name) for name in names]


class Descriptor(Component):
    """A recipe for a module that turns `Atoms` into `Features`."""

    entry_points: ClassVar[str] = "descriptors"

    @property
    def parts(self) -> Sequence[Single]:
        """The descriptors that it is made of, each with one neighbour list."""
        raise NotImplementedError


class Single(Descriptor):
    """A descriptor on one neighbour list."""

    mixes_types: ClassVar[bool] = False
    """Whether its list holds all types together, and its features tell the centre's."""

    neighbors: str = "neighbors"
    """The `name` of the `neighbor_stats` stage whose list it uses."""
    rcut_smth: NonNegativeFloat = 0.5
    """The distance from which a neighbour fades, to nothing at the list's `rcut`."""
    neuron: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (10, 20, 40)
    """The widths of the embedding network."""
    activation_function: Activation = "tanh"
    resnet_dt: bool = False
    """Scale the layers that have a skip connection by learned vectors."""
    type_one_side: bool = False
    """Let the embedding depend on the neighbour's type alone, not on the centre's too."""
    set_davg_zero: bool = False
    """Leave the mean in when standardising."""

    @property
    def parts(self) -> Sequence[Single]:
        return [self]

    @property
    def sizes(self) -> tuple[int, int]:
        """How many features it gives, and how many vectors."""
        raise NotImplementedError

    def lists(self, spec: Spec) -> Neighborhood:
        known = spec.extras["neighbors"]
        if self.neighbors not in known:
            message, hint = f"the data has no list '{self.neighbors}'", suggest(self.neighbors, known, "lists")
            raise ConfigError(message, hint=hint, field="model.descriptor.neighbors")
        return Neighborhood.from_dict(known[self.neighbors])

    def check(self, spec: Spec) -> None:
        lists = self.lists(spec)
        if lists.by_type == self.mixes_types:
            raise ConfigError(
                f"this descriptor needs a list {'of all types together' if lists.by_type else 'with slots by type'}",
                hint=f"set `by_type: {str(not lists.by_type).lower()}` on the `neighbor_stats` of '{lists.name}'",
                field="model.descriptor",
            )
        if self.rcut_smth >= lists.rcut:
            message = f"`rcut_smth` is {self.rcut_smth}, but the list ends at {lists.rcut}"
            raise ConfigError(message, hint="lower it", field="model.descriptor.rcut_smth")

    def build(self, spec: Spec, statistics: Mapping[str, Any]) -> torch.nn.Module:
        """`statistics` has the environment matrix's `mean` and `std`, by type and column."""
        raise NotImplementedError

    def _moments(self, statistics: Mapping[str, Any], columns: int) -> tuple[torch.Tensor, torch.Tensor]:
        import torch

        mean, std = (torch.tensor(statistics[name], dtype=torch.float64)[:, :columns] for name in ("mean", "std"))
        return torch.zeros_like(mean) if self.set_davg_zero else mean, std


class ByType(Single):
    """A descriptor with an embedding network for each pair of types."""

    exclude_types: tuple[tuple[str, str], ...] = ()
    """Pairs of elements that do not see each other."""

    def check(self, spec: Spec) -> None:
        super().check(spec)
        self._excluded(spec)

    def build(self, spec: Spec, statistics: Mapping[str, Any]) -> torch.nn.Module:
        from stages.atoms.networks.layers import embedding_network
        from stages.atoms.networks.smooth import Smooth

        lists, (features, vectors) = self.lists(spec), self.sizes
        count = len(lists.sel) ** (1 if self.type_one_side else 2)
        networks = [embedding_network(1, self.neuron, self.activation_function, self.resnet_dt) for _ in range(count)]
        moments, axis = self._moments(statistics, 4 if vectors else 1), features // vectors if vectors else None
        return Smooth(lists, self.rcut_smth, *moments, networks, self.neuron[-1], axis, self._excluded(spec))

    def _excluded(self, spec: Spec) -> set[tuple[int, int]]:
        pairs = [type_numbers(pair, spec, "model.descriptor.exclude_types") for pair in self.exclude_types]
        return {(a, b) for a, b in pairs}


class Angular(Single):
    """A descriptor that sees directions too."""

    axis_neuron: PositiveInt = 4
    """The embedding's first columns, which all its columns are multiplied with."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.axis_neuron > self.neuron[-1]:
            message = f"`axis_neuron` is {self.axis_neuron}, but the embedding has {self.neuron[-1]} columns"
            raise ConfigError(message, hint="lower it, or widen the last of `neuron`", field="axis_neuron")
        return self

    @property
    def sizes(self) -> tuple[int, int]:
        return self.neuron[-1] * self.axis_neuron, self.neuron[-1]


class SeA(Angular, ByType):
    """`se_e2_a`: the smooth descriptor of distances and angles."""


class SeR(ByType):
    """`se_e2_r`: the smooth descriptor of distances alone."""

    @property
    def sizes(self) -> tuple[int, int]:
        return self.neuron[-1], 0


class SeAtten(Angular):
    """`se_atten` (DPA-1): one embedding network that is told the types, and attention between neighbours.

    Its energy jumps a little when a neighbour crosses the cutoff. That of `se_atten_v2` does not.
    """

    mixes_types: ClassVar[bool] = True
    smooth: ClassVar[bool] = False

    set_davg_zero: bool = True
    tebd_dim: PositiveInt = 8
    """The width of the learned embedding of types."""
    attn: PositiveInt = 128
    """The width of queries, keys and values."""
    attn_layer: NonNegativeInt = 2
    attn_dotr: bool = True
    """Multiply the attention between two neighbours by the cosine of their angle."""
    temperature: PositiveFloat | None = 1.0
    """The factor of the logits; null for one over the root of `attn`."""

    @property
    def sizes(self) -> tuple[int, int]:
        features, vectors = super().sizes
        return features + self.tebd_dim, vectors

    def build(self, spec: Spec, statistics: Mapping[str, Any]) -> torch.nn.Module:
        from stages.atoms.networks.attention import Attention
        from stages.atoms.networks.layers import embedding_network

        return Attention(
            self.lists(spec),
            self.rcut_smth,
            *self._moments(statistics, 4),
            lambda inputs: embedding_network(inputs, self.neuron, self.activation_function, self.resnet_dt),
            width=self.neuron[-1],
            axis_neuron=self.axis_neuron,
            type_one_side=self.type_one_side,
            smooth=self.smooth,
            tebd_dim=self.tebd_dim,
            attn=self.attn,
            attn_layer=self.attn_layer,
            attn_dotr=self.attn_dotr,
            temperature=self.temperature or self.attn**-0.5,
        )


class SeAttenV2(SeAtten):
    """`se_atten_v2`: types have a network of their own, and they and the attention fade at the cutoff."""

    smooth: ClassVar[bool] = True

    set_davg_zero: bool = False
    temperature: PositiveFloat | None = None


class Hybrid(Descriptor):
    """The features of several descriptors, side by side. Each may have a list with its own cutoff."""

    descriptors: Annotated[tuple[Descriptor, ...], Field(min_length=1)]

    @property
    def parts(self) -> Sequence[Single]:
        return [part for descriptor in self.descriptors for part in descriptor.parts]
