"""`prune`: sets a trained model's least important weights to zero, and fine-tunes the rest."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from pipeline import ConfigError, Evaluator, Refinement, Role, pictures

if TYPE_CHECKING:
    import torch

    from pipeline import World


class Prune(Refinement):
    """Unstructured pruning of any field's model, through the evaluator's public hooks alone.

    The result has the same parameters as its input, with zeros in them.
    """

    sparsity: Annotated[float, Field(gt=0, lt=1)]
    """The share of the chosen weights that become zero."""
    importance: Literal["magnitude", "gradient"] = "magnitude"
    """`|w|`; or the sum of `(w * gradient)^2` over some training batches, which estimates the change in the loss."""
    batches: PositiveInt = 32
    """How many batches `gradient` looks at."""
    scope: Literal["relative", "global", "layer"] = "relative"
    """How layers share the cut. `global` ranks all weights together, which can empty a layer of small ones;
    `relative` does so after scaling each layer's scores (LAMP); `layer` gives each the same sparsity."""
    include: Annotated[tuple[str, ...], Role.UNORDERED] = ()
    """Patterns of the parameters to prune, such as `blocks.*.weight`. By default all matrices and kernels."""
    exclude: Annotated[tuple[str, ...], Role.UNORDERED] = ()
    rounds: PositiveInt = 1
    """Reach `sparsity` in this many ever smaller cuts, with a fine-tuning after each."""
    finetune: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.importance != "gradient" and self.batches != type(self).model_fields["batches"].default:
            raise ConfigError("`batches` does nothing here", hint="add `importance: gradient`", field="batches")
        if not self.finetune and (self.epochs or self.steps):
            raise ConfigError("a length is given, but nothing is fine-tuned", hint="remove one", field="finetune")
        return self

    def refine(self, model: torch.nn.Module, evaluator: Evaluator, world: World) -> Mapping[str, float]:
        from stages.prune.pruner import Pruner

        pruner, figures = Pruner(evaluator, self.include, self.exclude), dict[str, float]()

        def validate(prefix: str) -> None:
            if evaluator.can_evaluate and isinstance(found := evaluator.evaluate(), tuple):
                figures.update({f"{prefix}val/{name}": value for name, value in found[1].items() if name != "default"})

        validate("dense/")
        for done in range(1, self.rounds + 1):
            scores = pruner.sensitivities(self.batches) if self.importance == "gradient" else pruner.magnitudes()
            # Cubic, so that most goes early, while there is much to spare.
            pruner.cut(scores, self.sparsity * (1 - (1 - done / self.rounds) ** 3), self.scope)
            if self.finetune:
                if done == self.rounds:
                    validate("untuned/")
                pruner.finetune()
        validate("")
        weights, zeros = (sum(counts) for counts in zip(*pruner.counts().values(), strict=True))
        return {
            "sparsity": zeros / weights,
            "weights": weights,
            "parameters": sum(parameter.numel() for parameter in model.parameters()),
            "nonzero": sum(int(parameter.count_nonzero()) for parameter in model.parameters()),
            **figures,
        }

    def illustrate(self, model: torch.nn.Module, figures: Mapping[str, float]) -> Iterable[pictures.Picture]:
        from stages.prune.pruner import choose

        weights = choose(model, self.include, self.exclude)
        yield pictures.Bars(
            title="Sparsity by layer",
            labels=[name.removesuffix(".weight") for name in weights],
            series={"pruned": [1 - int(weight.count_nonzero()) / weight.numel() for weight in weights.values()]},
            y="share of zeros",
            reference=self.sparsity,
            caption="The line marks the sparsity of all layers together.",
        )
        if names := [name for name in figures if name.startswith("val/")]:
            states = {"dense": "dense/", **({"before the last fine-tuning": "untuned/"} if self.finetune else {})}
            rows = [[state, *(figures[prefix + name] for name in names)] for state, prefix in states.items()]
            rows.append(["pruned", *(figures[name] for name in names)])
            yield pictures.Table(title="What pruning costs", columns=["model", *names], rows=rows)
