"""An ensemble forecast by flow matching, as a task of one's own. flow-matching.yaml trains it with the built-in U-Net.

The network learns the velocity that carries noise, along a straight line, to the change over the next step. Each member
of a forecast follows that velocity from noise of its own.
"""

from dataclasses import replace

import numpy as np
import torch

from pipeline import GridTask, Prediction, Spec


class FlowMatching(GridTask):
    variable: str
    """It has time, and one to three axes of space."""
    history: int = 2
    members: int = 8
    solver_steps: int = 8

    def sampling(self, schema):
        return {"variables": [self.variable], "window": self.history, "lead": 1}

    def spec(self, schema):
        """The channels are the history, the point on the line, and how far along that is."""
        stepped = (schema.axis, schema.window_axis)
        grid = {axis: size for axis, size in schema.template[self.variable].sizes.items() if axis not in stepped}
        sizes = {"channel": self.history + 2, **grid}
        return Spec([self.variable], list(sizes), sizes, {"grid": list(grid), "outputs": grid})

    def calibrate(self, spec, batches):
        change = next(batches)[self.variable].diff(dim=1).square().nanmean().sqrt()
        return replace(spec, extras={**spec.extras, "change": float(change)})

    def training_step(self, model, batch, step):
        frames, generators = batch[self.variable], step.generators(batch)
        change = (frames[:, -1] - frames[:, -2]) / step.spec.extras["change"]
        noise = _noise(generators, change)
        progress = change.new_tensor([own.random() for own in generators]).view(-1, *[1] * (change.ndim - 1))
        point = torch.lerp(noise, change.nan_to_num(), progress)
        errors = (self._velocity(model, frames, point, progress, step) - (change - noise))[change.isfinite()]
        return errors.square().sum(), errors.numel()

    def predict(self, model, batch, step):
        frames, generators, members = batch[self.variable], step.generators(batch), []
        last, stride = frames[:, -2], 1 / self.solver_steps
        for _ in range(self.members):
            point = _noise(generators, last)
            for number in range(self.solver_steps):  # the midpoint rule; Euler's would narrow the spread
                halfway = point + stride / 2 * self._velocity(model, frames, point, number * stride, step)
                point = point + stride * self._velocity(model, frames, halfway, (number + 0.5) * stride, step)
            members.append(last + step.spec.extras["change"] * point)
        predicted, truth = {self.variable: torch.stack(members, dim=1)}, {self.variable: frames[:, -1]}
        return Prediction(predicted, truth, frame=self.history, initial=self.history - 1, members=True)

    def scoring(self):
        return {"metrics": ["rmse", "crps", "spread_skill"], "baselines": ["persistence"]}

    def _velocity(self, model, frames, point, progress, step):
        history = frames[:, :-1].nan_to_num()
        tendencies = history.diff(dim=1) / step.spec.extras["change"]
        where = torch.stack([point, progress * torch.ones_like(point)], dim=1)
        return model(torch.cat([tendencies, history[:, -1:], where], dim=1))


def _noise(generators, like):
    """From each sample's own generator, so that neither the batch nor the ranks change it."""
    return torch.as_tensor(np.stack([own.standard_normal(like.shape[1:]) for own in generators])).to(like)
