"""DINOv2's small vision transformer with a new head, for finetune.yaml. It needs `pip install '.[finetune]'`."""

import torch
from transformers import Dinov2Config, Dinov2Model


class Classifier(torch.nn.Module):
    def __init__(self, spec, side: int = 70):
        """Images are resized to `side`, a multiple of the backbone's patches of 14 pixels."""
        super().__init__()
        self.side = side
        self.backbone = Dinov2Model(Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518))
        self.head = torch.nn.Linear(2 * 384, len(spec.extras["classes"]))

    def forward(self, images):
        images = torch.nn.functional.interpolate(images, (self.side, self.side), mode="bilinear")
        tokens = self.backbone(images.expand(-1, 3, -1, -1)).last_hidden_state
        return self.head(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=1))
