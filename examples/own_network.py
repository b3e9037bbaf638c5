"""Train a network of your own on two ranks, watch the run, and use its ONNX file.

    python examples/own_network.py crops/ runs/own

The command takes the same network: in this folder, give it model.name=own_network:PlainNet.
"""

import sys

from torch import Tensor, nn

import svface


class PlainNet(nn.Module):
    """svface passes dim, side and dropout, and each key of model.options."""

    def __init__(self, dim: int, side: int, dropout: float, width: int = 16) -> None:
        super().__init__()
        widths = [3, width, 2 * width, 4 * width]
        self.stages = nn.Sequential(*map(stage, widths, widths[1:]), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.embedding = nn.Sequential(nn.Dropout(dropout), nn.Linear(widths[-1], dim), nn.BatchNorm1d(dim))

    def forward(self, images: Tensor) -> Tensor:
        return self.embedding(self.stages(images))


def stage(inputs: int, outputs: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.PReLU(outputs))


def watch(event: svface.Event) -> None:
    if event.kind == "step":
        print(f"step {event.step}: loss {event.metrics['loss']:.3f}")
    elif event.kind == "save":
        print(f"saved {event.checkpoint}")


if __name__ == "__main__":
    crops, out = sys.argv[1:]
    svface.register_backbone("plain", PlainNet)
    overrides = {"data.train": crops, "out": out, "model.name": "plain", "model.options.width": 8}
    trained = svface.train("smoke", overrides, nproc=2, callback=watch)
    print(f"{trained.onnx} takes {svface.Recognizer(trained.onnx).preprocessing}")
