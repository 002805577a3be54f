"""Reads Python's documentation a character at a time, and guesses how many are left of each word. It uses `Trainer`.

perdure run --nproc-per-node=3 examples/sequence_regression/train.py [config.yaml]
"""

import logging
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import yaml
from torch import nn
from torch.nn.functional import pad
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence

import perdure

DEFAULT_CONFIG = Path(__file__).with_name("config.yaml")
CONTEXT = 6  # characters before each, that its guess may look at
OPTIMIZERS = {"adam": torch.optim.Adam, "sgd": lambda parameters, lr: torch.optim.SGD(parameters, lr, momentum=0.9)}


class Reader(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.embed = nn.Embedding(128, 16)
        self.mix = nn.Conv1d(16, width, CONTEXT + 1)
        self.head = nn.Sequential(nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, characters):
        return self.head(self.mix(self.embed(characters).mT).mT).squeeze(-1)


def example(line):
    left = [len(re.match(r"\w*", line[place:])[0]) for place in range(len(line))]
    return torch.tensor(list(line.encode("ascii", "replace"))), torch.tensor(left, dtype=torch.float32)


def collate(lines):
    characters, targets = zip(*map(example, lines), strict=True)
    return pad_sequence(characters, batch_first=True), pad_sequence(targets, batch_first=True)


def squared_error(model, batch, chunk):
    """The mean over lines. With a `chunk`, each stretch of so many characters has a forward call of its own."""
    characters, targets = batch
    length = characters.shape[1]
    chunk = chunk or length
    padded = pad(characters, (CONTEXT, -length % chunk))
    guesses = [model(padded[:, start : start + CONTEXT + chunk].contiguous()) for start in range(0, length, chunk)]
    errors = (torch.cat(guesses, 1)[:, :length] - targets).square() * (characters > 0)
    return (errors.sum(1) / (characters > 0).sum(1)).mean()


def main(path=DEFAULT_CONFIG):
    config = yaml.safe_load(Path(path).read_bytes())
    lines = sorted({" ".join(line.split()) for text in topics.values() for line in text.splitlines() if len(line) > 20})
    options = {"collate_fn": collate, "num_workers": config["loader_workers"]}
    training = perdure.Loader(lines[1::4], config["global_batch_size"], shuffle=True, drop_last=True, **options)
    held_out = perdure.Loader(lines[::16], 200, collate_fn=collate)

    job = perdure.init()
    logging.basicConfig(level=logging.WARNING if job.rank else logging.INFO, format="%(message)s")
    torch.manual_seed(config["seed"] + job.rank)
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    reader = Reader().to(job.device)
    model = torch.compile(DistributedDataParallel(reader), backend=config["compile_backend"])
    optimizer = OPTIMIZERS[config["optimizer"]](model.parameters(), lr=config["learning_rate"])
    chunk = config["streaming"] and config["chunk"]

    trainer = perdure.Trainer(
        model,
        optimizer,
        lambda batch: squared_error(model, batch, chunk),
        epoch_schedulers=torch.optim.lr_scheduler.StepLR(optimizer, 1, config["decay"]),
        clip_norm=5.0,
    )
    job.record(config)
    validation = perdure.Validation(held_out, lambda batch: squared_error(reader, batch, chunk), monitor="loss")
    if scores := trainer.fit(training, epochs=config["epochs"], validation=validation):
        constant = torch.cat([example(line)[1] for line in held_out.dataset]).var()
        logging.info("squared error %.3f, against %.3f for the best constant", scores["loss"], constant)


if __name__ == "__main__":
    main(*sys.argv[1:])
