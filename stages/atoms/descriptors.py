"""Descriptors: how a model sees an atom's surroundings. Describing one does not import torch.

Fields have DeePMD's names and defaults. `rcut` and `sel` belong to the neighbour list, which `neighbors` names.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from pipeline import Component, ConfigError, Spec, limits, suggest
from stages.atoms.neighbors import Neighborhood

if TYPE_CHECKING:
    import torch

    from stages.atoms.networks.local import LocalFrames
    from stages.atoms.networks.statistics import Moments

Activation = Literal["tanh", "gelu", "gelu_tf", "relu", "relu6", "softplus", "sigmoid", "silu"]
OTHER_NAMES = {"se_a": "se_e2_a", "se_r": "se_e2_r", "dpa1": "se_atten"}
"""What deepmd-kit's inputs and files also call some descriptors."""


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
    def parts(self) -> Sequence[Part]:
        """The descriptors that it is made of, each with one neighbour list."""
        raise NotImplementedError


class Part(Descriptor):
    """A descriptor on one neighbour list."""

    mixes_types: ClassVar[bool] = False
    """Whether its list holds all types together, and its features tell the centre's."""

    neighbors: str = "neighbors"
    """The `name` of the `neighbor_stats` stage whose list it uses."""

    @property
    def parts(self) -> Sequence[Part]:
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

    def measuring(self, spec: Spec) -> Moments:
        """What takes its statistics from the training frames."""
        raise NotImplementedError

    def build(self, spec: Spec, statistics: Mapping[str, Any]) -> torch.nn.Module:
        """`statistics` has the `mean` and `std` of what it sees, by the centre's type and column."""
        raise NotImplementedError


class Single(Part):
    """A descriptor that embeds each neighbour's distance, which fades at the cutoff."""

    rcut_smth: NonNegativeFloat = 0.5
    """The distance from which a neighbour fades, to nothing at the list's `rcut`."""
    neuron: Annotated[tuple[limits.Width, ...], Field(min_length=1)] = (10, 20, 40)
    """The widths of the embedding network."""
    activation_function: Activation = "tanh"
    resnet_dt: bool = False
    """Scale the layers that have a skip connection by learned vectors."""
    type_one_side: bool = False
    """Let the embedding depend on the neighbour's type alone, not on the centre's too."""
    set_davg_zero: bool = False
    """Leave the mean in when standardising."""

    def check(self, spec: Spec) -> None:
        super().check(spec)
        if self.rcut_smth >= (rcut := self.lists(spec).rcut):
            message = f"`rcut_smth` is {self.rcut_smth}, but the list ends at {rcut}"
            raise ConfigError(message, hint="lower it", field="model.descriptor.rcut_smth")

    def measuring(self, spec: Spec) -> Moments:
        from stages.atoms.networks.statistics import MatrixMoments

        return MatrixMoments(self.lists(spec), self.rcut_smth)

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

        lists = self.lists(spec)
        features, vectors = self.sizes
        count = len(lists.sel) ** (1 if self.type_one_side else 2)
        networks = [embedding_network(1, self.neuron, self.activation_function, self.resnet_dt) for _ in range(count)]
        mean, std = self._moments(statistics, 4 if vectors else 1)
        axis_neuron = features // vectors if vectors else None
        return Smooth(lists, self.rcut_smth, mean, std, networks, self.neuron[-1], axis_neuron, self._excluded(spec))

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

    set_davg_zero: bool = True
    tebd_dim: limits.Width = 8
    """The width of the learned embedding of types."""
    attn: limits.Width = 128
    """The width of queries, keys and values."""
    attn_layer: limits.LayersOrZero = 2
    attn_dotr: bool = True
    """Multiply the attention between two neighbours by the cosine of their angle."""
    temperature: PositiveFloat | None = 1.0
    """The factor of the logits; null for one over the root of `attn`."""
    ln_eps: PositiveFloat = 1e-5
    """What layer normalisation adds to the variance. deepmd-kit has 1e-3 on TensorFlow."""
    tebd_input_mode: Literal["concat", "strip"] = "concat"
    """Whether types go into the embedding network beside the distance, or through a network of their own."""
    smooth_type_embedding: bool = False
    """Let the attention, and what that network gives, fade at the cutoff."""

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
            strip=self.tebd_input_mode == "strip",
            smooth=self.smooth_type_embedding,
            tebd_dim=self.tebd_dim,
            attn=self.attn,
            attn_layer=self.attn_layer,
            attn_dotr=self.attn_dotr,
            temperature=self.temperature or self.attn**-0.5,
            ln_eps=self.ln_eps,
        )


class SeAttenV2(SeAtten):
    """`se_atten_v2`: types have a network of their own, and they and the attention fade at the cutoff."""

    set_davg_zero: bool = False
    temperature: PositiveFloat | None = None
    tebd_input_mode: Literal["strip"] = "strip"
    smooth_type_embedding: Literal[True] = True


class LocFrame(Part):
    """`loc_frame`, DeePMD's first descriptor: the neighbours, nearest first, in axes that two of them define.

    Its energy jumps whenever two neighbours change places. The list's `sel` is `sel_a` plus `sel_r`.
    """

    sel_a: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]
    """For each element, how many of the nearest neighbours are seen with their directions."""
    sel_r: tuple[NonNegativeInt, ...]
    """How many after those are seen by their distances alone."""
    axis_rule: tuple[int, ...]
    """Six numbers for each element, three for each of its two axes: 0 for a neighbour among `sel_a` or 1 among
    `sel_r`, that neighbour's type, and its place from 0. As in DeePMD, a negative type stands for all but one."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        count = len(self.sel_a)
        for field, length in (("sel_r", count), ("axis_rule", 6 * count)):
            if len(getattr(self, field)) != length:
                message = f"`{field}` has {len(getattr(self, field))} numbers, and `sel_a` is for {count} elements"
                raise ConfigError(message, hint=f"give {length}", field=field)
        for number, rules in enumerate(self._axes):
            for slots, place in rules:
                if not 0 <= place < len(slots):
                    message = f"`axis_rule` {list(self.axis_rule[6 * number : 6 * number + 6])} names no neighbour"
                    hint = "each axis is 0 or 1, a type, and a place below that type's `sel_a` or `sel_r`"
                    raise ConfigError(message, hint=hint, field="axis_rule")
            if rules[0] == rules[1]:
                message = f"`axis_rule` gives type {number} the same neighbour for both axes"
                raise ConfigError(message, hint="name two different ones", field="axis_rule")
        return self

    @property
    def sizes(self) -> tuple[int, int]:
        return 4 * sum(self.sel_a) + sum(self.sel_r), 0

    def check(self, spec: Spec) -> None:
        super().check(spec)
        lists = self.lists(spec)
        wanted = [near + far for near, far in zip(self.sel_a, self.sel_r, strict=True)]
        if list(lists.sel) != wanted:
            message = f"`sel_a` and `sel_r` add up to {wanted}, for the elements {list(lists.type_map)}"
            hint = f"give a number for each element, and set `sel: {wanted}` on the `neighbor_stats` of '{lists.name}'"
            raise ConfigError(message, hint=hint, field="model.descriptor")

    def measuring(self, spec: Spec) -> Moments:
        from stages.atoms.networks.statistics import FeatureMoments

        count, size = len(self.sel_a), self.sizes[0]
        unscaled = self.build(spec, {"mean": [[0.0] * size] * count, "std": [[1.0] * size] * count})
        return FeatureMoments(unscaled, count, size)

    def build(self, spec: Spec, statistics: Mapping[str, Any]) -> LocalFrames:
        import torch

        from stages.atoms.networks.local import LocalFrames

        mean, std = (torch.tensor(statistics[name], dtype=torch.float64) for name in ("mean", "std"))
        return LocalFrames(self.lists(spec), mean, std, self._slots(radial=0), self._slots(radial=1), self._axes)

    def _slots(self, radial: int, kinds: Sequence[int] | None = None, most: int | None = None) -> list[int]:
        """The list's slots that belong to `sel_a`, or with `radial` to `sel_r`: up to `most` for each of `kinds`."""
        slots: list[int] = []
        for kind in range(len(self.sel_a)) if kinds is None else kinds:
            start = sum(self.sel_a[:kind]) + sum(self.sel_r[:kind]) + radial * self.sel_a[kind]
            slots += range(start, start + (self.sel_r if radial else self.sel_a)[kind])[:most]
        return slots

    @property
    def _axes(self) -> list[list[tuple[list[int], int]]]:
        """For each type and axis, the slots that its neighbour is chosen from, and its place by distance there."""
        count, found = len(self.sel_a), []
        for start in range(0, len(self.axis_rule), 3):
            radial, kind, place = self.axis_rule[start : start + 3]
            if radial not in (0, 1) or kind >= count:
                slots = []
            elif kind >= 0:
                slots = self._slots(radial, [kind])
            else:  # DeePMD leaves out one type, which it counts differently for the two kinds of neighbour
                left_out = -kind if radial else -kind - 1
                slots = self._slots(radial, [other for other in range(count) if other != left_out], most=3)
            found.append((slots, place))
        return [found[start : start + 2] for start in range(0, len(found), 2)]


class Hybrid(Descriptor):
    """The features of several descriptors, side by side. Each may have a list with its own cutoff."""

    descriptors: Annotated[tuple[Descriptor, ...], Field(min_length=1)]

    @property
    def parts(self) -> Sequence[Part]:
        return [part for descriptor in self.descriptors for part in descriptor.parts]
