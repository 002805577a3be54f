"""The network, and a plain object that holds it with its best score."""

import torch
from torch import nn
from torch.nn.functional import interpolate

CLASSES = 11  # the ten digits, and the background


def block(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.fine = block(3, width)
        self.coarse = nn.Sequential(block(width, width, 2), block(width, 2 * width), block(2 * width, 2 * width))
        self.head = nn.Conv2d(3 * width, CLASSES, 1)

    def forward(self, images):
        fine = self.fine(images)
        return self.head(torch.cat([fine, interpolate(self.coarse(fine), scale_factor=2)], 1))


class Segmenter:
    def __init__(self, job, width):
        self.network = nn.parallel.DistributedDataParallel(UNet(width).to(job.device))
        self.best = job.best(mode="max")
