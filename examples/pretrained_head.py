"""Train a private linear head on a frozen ResNet-18 that was pretrained on ImageNet.

    pip install timm
    python examples/pretrained_head.py [OVERRIDES]

The first run downloads the weights (47 MB) from Hugging Face.
"""

import sys

import timm
import torch
from torch import Tensor, nn

import fl_dp


class Backbone(nn.Module):
    """A timm model's pooled features, for grey or colour pixels in [0, 1]."""

    def __init__(self, name: str, size: int) -> None:
        super().__init__()
        self.size = size
        self.network = timm.create_model(name, pretrained=True, num_classes=0)
        # These constants come with the weights, so they tell nothing about the private data.
        published = timm.data.resolve_model_data_config(self.network)
        self.mean = nn.Buffer(torch.tensor(published["mean"]).view(3, 1, 1))
        self.std = nn.Buffer(torch.tensor(published["std"]).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        resized = nn.functional.interpolate(images, self.size, mode="bilinear")
        features = self.network((resized - self.mean) / self.std)
        # Each example is standardised alone: statistics of a batch would leak.
        return nn.functional.layer_norm(features, features.shape[1:])


if __name__ == "__main__":
    result = fl_dp.run(
        [
            "data.normalize=false",
            "features=custom",
            "features._target_=pretrained_head.Backbone",
            "+features.name=resnet18.a1_in1k",
            "+features.size=64",
            "model=linear",
            "dp.trust=central",
            "dp.target_epsilon=3",
            *sys.argv[1:],
        ]
    )
    print(result)
