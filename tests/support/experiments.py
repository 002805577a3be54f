"""Two small but real jobs that accumulate: a convnet on images with a ragged last batch, and a transformer on text."""

import hashlib
import random
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import perdure

PAD = -100


class Images(torch.utils.data.Dataset):
    def __init__(self):
        self.pixels = torch.randn(100, 1, 8, 8, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        image = self.pixels[index].roll(random.randrange(3), -1) + torch.randn(8) * np.random.rand() / 10
        return image, int(self.pixels[index, 0, 0, :4].argmax())


def convnet():
    """Seven micro-batches a step, and two in an epoch's last, so that ranks have unequal counts and some have none."""
    model = nn.Sequential(
        *(nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Dropout2d(0.2)),
        *(nn.Conv2d(6, 6, 3), nn.BatchNorm2d(6, momentum=None), nn.ReLU(), nn.Dropout(0.2)),
        *(nn.Flatten(), nn.Linear(96, 4)),
    ).to(memory_format=torch.channels_last)
    return model, perdure.Loader(Images(), 31, shuffle=True), lambda logits, y: (cross_entropy(logits, y), None)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.place, self.head = nn.Embedding(128, 16), nn.Embedding(24, 16), nn.Linear(16, 128)
        self.head.weight = self.embed.weight
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True) for _ in range(2))

    def forward(self, tokens):
        x = self.embed(tokens) + self.place.weight[: tokens.shape[1]]
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True) if random.random() > 0.3 else x  # so some gradients are missing
        return self.head(x)


def read_topic(name, start):
    return [line for line in topics[name].splitlines() if len(line.strip()) > 1][start:]


def encode(line):
    return torch.tensor(list(line.strip().encode("ascii", "replace")[:25]))


def pad(lines):
    tokens = nn.utils.rnn.pad_sequence(lines, batch_first=True, padding_value=PAD)
    return tokens[:, :-1].clamp(min=0), tokens[:, 1:]


def transformer():
    """It learns Python's own documentation, a shard for each topic, with a loss that is a mean over tokens."""
    lines = perdure.Stream(
        {name: len(read_topic(name, 0)) for name in sorted(topics)[:5]}, read_topic, transform=encode, window=10
    )
    loader = perdure.Loader(lines, 29, shuffle=True, collate_fn=pad)
    return Transformer(), loader, lambda logits, y: (cross_entropy(logits.flatten(0, 1), y.flatten()), (y != PAD).sum())


def train(job, kind, steps, during=lambda job: None, optimizer_of=torch.optim.AdamW):
    """A digest of the weights, the statistics and every step's loss."""
    torch.manual_seed(job.rank)
    model, loader, score = {"convnet": convnet, "transformer": transformer}[kind]()
    model = DistributedDataParallel(model.to(job.device), find_unused_parameters=kind == "transformer")
    optimizer, losses = optimizer_of(model.parameters(), lr=0.01), []
    job.track(model=model, optimizer=optimizer, losses=losses)
    for micro_batches in job.accumulated_steps(loader, 5, total=steps):
        optimizer.zero_grad()
        for x, y in micro_batches:
            loss, weight = score(model(x.to(job.device)), y.to(job.device))
            job.backward(loss, weight=weight)
            during(job)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(micro_batches.loss.item())
    assert len(losses) == job.step and np.mean(losses[-4:]) < np.mean(losses[:4])
    tensors = (tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values())
    return hashlib.sha256(b"".join(tensors) + repr(losses).encode()).hexdigest()
