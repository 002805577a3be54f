"""An autoencoder with a classifier on its code, for handwritten digits: three optimizers, and no DDP wrapper.

perdure run --nproc-per-node=3 examples/multi_optimizer/train.py [--max-steps N]
"""

import argparse
from importlib.metadata import distribution

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import perdure


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 16))
        self.decoder = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.Sigmoid())
        self.classifier = nn.Linear(16, 10)

    def forward(self, images):
        code = self.encoder(images)
        return self.decoder(code), self.classifier(code)


def named_losses(model, images, labels):
    drawn, logits = model(images)
    return {"reconstruction": mse_loss(drawn, images), "classification": cross_entropy(logits, labels)}


def summarise(model, images, writer, step):
    """Digits above, and what the model makes of them below."""
    with torch.no_grad():
        rows = torch.stack([images, model(images)[0]]).view(2, -1, 8, 8)
    writer.add_image("reconstructions", rows.permute(0, 2, 1, 3).reshape(1, 16, -1), step)


class Trainer:
    def __init__(self, job, model, optimizers, summary, options):
        self.job, self.model, self.optimizers, self.summary, self.options = job, model, optimizers, summary, options
        for parameter in model.parameters():
            dist.broadcast(parameter.detach(), src=0)
        self.scores = {}
        job.track(model=model, optimizers=optimizers, scores=self.scores)
        self.board = job.log_to(perdure.TensorBoard())

    def fit(self, training, held_out):
        job, options = self.job, self.options
        with tqdm(total=options.max_steps, initial=job.step, disable=True if job.rank else None) as bar:
            for epoch in job.epochs(options.epochs):
                for batch in job.steps(training):
                    self.learn(*(tensor.to(job.device) for tensor in batch))
                    bar.update()
                    if (done := job.step + 1) % options.validate_every == 0:
                        self.validate(held_out, done)
                        job.save("current")
                    if done % options.save_every == 0:
                        job.save(f"after-{done}-steps")
                    if done == options.max_steps:
                        break
                if job.step == options.max_steps:
                    break
                if (epoch + 1) % options.save_every_epochs == 0:
                    job.save(f"after-{epoch + 1}-epochs")
        job.save("final")

    def learn(self, images, labels):
        self.model.zero_grad()
        losses = named_losses(self.model, images, labels)
        self.job.backward(sum(losses.values()))
        for parameter in self.model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= self.job.world_size
        for optimizer in self.optimizers.values():
            optimizer.step()
        self.job.log(**losses)

    def validate(self, held_out, step):
        def score(batch):
            images, labels = (tensor.to(self.job.device) for tensor in batch)
            self.board.use(lambda writer: self.summary(self.model, images[:8], writer, step))
            accuracy = (self.model(images)[1].argmax(1) == labels).float().mean()
            return named_losses(self.model, images, labels) | {"accuracy": accuracy}

        self.scores.update(self.job.validate(held_out, score, limit=self.options.validation_batches, rank_zero=True))
        self.job.log(**{f"validation/{name}": value for name, value in self.scores.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {"epochs": 10, "max-steps": 200, "validate-every": 40, "validation-batches": 2}
    for flag, default in (defaults | {"save-every": 100, "save-every-epochs": 3}).items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    options = parser.parse_args()

    table = np.loadtxt(distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz"), delimiter=",")
    images, labels = torch.tensor(table[:, :64] / 16, dtype=torch.float32), torch.tensor(table[:, 64]).long()
    training = perdure.Loader(TensorDataset(images[300:], labels[300:]), global_batch_size=64, shuffle=True)
    held_out = DataLoader(TensorDataset(images[:300], labels[:300]), batch_size=100)

    job = perdure.init()
    job.record(options)
    torch.manual_seed(job.rank)
    model = Model().to(job.device)
    optimizers = {
        "encoder": torch.optim.Adam(model.encoder.parameters(), lr=0.005),
        "decoder": torch.optim.RMSprop(model.decoder.parameters(), lr=0.003),
        "classifier": torch.optim.SGD(model.classifier.parameters(), lr=0.05, momentum=0.9),
    }
    trainer = Trainer(job, model, optimizers, summarise, options)
    trainer.fit(training, held_out)
    if job.rank == 0 and trainer.scores:
        print(f"accuracy {trainer.scores['accuracy']:.3f} after {job.step} steps")


if __name__ == "__main__":
    main()
