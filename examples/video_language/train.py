"""Finds the moment that a sentence asks for, in short films of handwritten digits. It stops early when it is done.

perdure run --nproc-per-node=3 examples/video_language/train.py [--patience N]
"""

import argparse
import logging
import random
from importlib.metadata import distribution

import numpy as np
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence

import perdure

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
SENTENCES = ["find the {}", "when is a {} written", "show where the {} comes in"]
WORDS = ["<padding>", *DIGITS, *sorted(set(" ".join(SENTENCES).split()) - {"{}"})]
LOSS_WEIGHTS = {"moment": 1.0, "relevance": 0.5}


class Films(torch.utils.data.Dataset):
    """Three to eight frames, of which just one shows the digit that the sentence names."""

    def __init__(self, table):
        self.frames = torch.tensor(table[:, :64] / 16, dtype=torch.float32)
        self.digits = table[:, 64].astype(int)
        self.others = [np.flatnonzero(self.digits != digit).tolist() for digit in range(10)]

    def __len__(self):
        return len(self.frames)

    def __getitem__(self, index):
        frames = random.sample(self.others[self.digits[index]], random.randint(2, 7))
        frames.insert(moment := random.randint(0, len(frames)), index)
        sentence = random.choice(SENTENCES).format(DIGITS[self.digits[index]])
        return self.frames[frames], torch.tensor([WORDS.index(word) for word in sentence.split()]), moment


def collate(samples):
    films, sentences, moments = zip(*samples, strict=True)
    present = pad_sequence([torch.ones(len(film), dtype=torch.bool) for film in films], batch_first=True)
    padded = (pad_sequence(sequences, batch_first=True) for sequences in (films, sentences))
    return *padded, present, torch.tensor(moments)


class Grounder(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.see = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, width))
        self.read = nn.EmbeddingBag(len(WORDS), width, padding_idx=0)
        self.hear = nn.Linear(8, width)  # these films are silent, so it gets no gradient

    def forward(self, films, sentences, sound=None):
        frames = self.see(films) if sound is None else self.see(films) + self.hear(sound)
        return (frames * self.read(sentences)[:, None]).sum(-1)


def losses_of(logits, present, moments):
    wanted = torch.arange(logits.shape[1], device=logits.device) == moments[:, None]
    relevance = binary_cross_entropy_with_logits(logits, wanted.float(), present.float(), reduction="none")
    return {
        "moment": cross_entropy(logits.masked_fill(~present, -torch.inf), moments),
        "relevance": (relevance.sum(1) / present.sum(1)).mean(),
    }


def train_an_epoch(job, model, optimizer, loader, options):
    losses, seconds = job.meters("losses"), job.meters("seconds")
    for batch in job.steps(loader):
        seconds.lap("data")
        films, sentences, present, moments = (tensor.to(job.device) for tensor in batch)
        seconds.lap("prepare")
        parts = losses_of(model(films, sentences), present, moments)
        total = sum(LOSS_WEIGHTS[name] * loss for name, loss in parts.items())
        seconds.lap("forward")
        optimizer.zero_grad()
        job.backward(total)
        nn.utils.clip_grad_norm_(model.parameters(), options.clip)
        optimizer.step()
        seconds.lap("backward")
        losses.add(total=total, **parts)
    means = losses.take()
    job.log(**{f"loss/{name}": mean for name, mean in means.items()})
    job.log(**{f"seconds/{name}": mean for name, mean in seconds.take().items()})
    return means


def evaluate(job, model, loader):
    def score(batch):
        films, sentences, present, moments = (tensor.to(job.device) for tensor in batch)
        found = model(films, sentences).masked_fill(~present, -torch.inf).argmax(1)
        return {"recall": (found == moments).float().mean()}

    recall = job.validate(loader, score, rank_zero=True)["recall"]
    job.log(recall=recall)
    return recall


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {"epochs": 30, "lr": 0.01, "warmup": 2, "drop": 6, "clip": 1.0, "patience": 2, "save-every": 4}
    for flag, default in defaults.items():
        parser.add_argument(f"--{flag}", type=type(default), default=default)
    return parser.parse_args()


def main():
    options = parse_options()
    table = np.loadtxt(distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz"), delimiter=",")
    training = perdure.Loader(Films(table[300:]), global_batch_size=96, shuffle=True, collate_fn=collate)
    held_out = perdure.Loader(Films(table[:300]), global_batch_size=100, collate_fn=collate)

    job = perdure.init()
    torch.manual_seed(job.rank)
    model = DistributedDataParallel(Grounder().to(job.device), find_unused_parameters=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda epoch: min(1, (epoch + 1) / options.warmup) * (0.1 if epoch >= options.drop else 1)
    )
    job.track(model=model, optimizer=optimizer, scheduler=scheduler, options=options)
    best = job.best(mode="max", patience=options.patience, min_delta=0.005)
    job.record(options)
    job.log_to(perdure.TensorBoard())
    if job.rank == 0:
        files = [logging.FileHandler(job.run_dir / "train.log")] if job.run_dir else []
        logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[logging.StreamHandler(), *files])

    if not job.resumed:
        logging.info("recall before training: %.3f", evaluate(job, model, held_out))
    for epoch in job.epochs(options.epochs):
        losses = train_an_epoch(job, model, optimizer, training, options)
        scheduler.step()
        best.update(recall := evaluate(job, model, held_out))
        logging.info("epoch %d: loss %.3f, recall %.3f", epoch, losses["total"], recall)
        job.save("latest")
        if (epoch + 1) % options.save_every == 0:
            job.save(f"after-{epoch + 1}-epochs")
    logging.info("best recall %.3f, at step %s; stopped after %d epochs", best.score or 0, best.step, job.epoch)


if __name__ == "__main__":
    main()
