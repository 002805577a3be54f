"""Finds handwritten digits that are painted onto photographs, pixel by pixel. It counts iterations, and logs to W&B.

perdure run --nproc-per-node=3 examples/segmentation/train.py [config.yaml]
"""

import os

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

import sys
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import torch
import yaml
from model import CLASSES, Segmenter
from PIL import Image
from torch.nn.functional import cross_entropy

import perdure

HERE = Path(__file__).parent
DATA = Path(distribution("scikit-learn").locate_file("sklearn/datasets"))
SIDE = 12
CLASS_WEIGHTS = torch.tensor([1.0] * 10 + [0.1])  # most pixels are background


class PaintedDigits(torch.utils.data.Dataset):
    """Each digit in white, at a random place on a random patch of a darkened photograph."""

    def __init__(self, table, photograph):
        self.ink = torch.tensor(table[:, :64], dtype=torch.float32).view(-1, 8, 8) / 16
        self.digits = table[:, 64].astype(int)
        self.photograph = torch.tensor(np.array(Image.open(DATA / "images" / photograph))).permute(2, 0, 1) / 400

    def __len__(self):
        return len(self.ink)

    def __getitem__(self, index):
        top, left = (np.random.randint(size - SIDE) for size in self.photograph.shape[1:])
        row, column = np.random.randint(SIDE - 7, size=2)
        ink = torch.zeros(SIDE, SIDE)
        ink[row : row + 8, column : column + 8] = self.ink[index]
        image = self.photograph[:, top : top + SIDE, left : left + SIDE] * (1 - ink) + ink
        return image, torch.where(ink > 0.4, self.digits[index], CLASSES - 1)


def learning_rate(step):
    warmup = min(1, (step + 1) / config["warmup_iterations"])
    return config["learning_rate"] * warmup * (1 - step / config["iterations"]) ** config["power"]


def score(batch):
    images, masks = (tensor.to(job.device) for tensor in batch)
    logits = model.network(images)
    pairs = (masks * CLASSES + logits.argmax(1)).flatten()
    confusion = pairs.bincount(minlength=CLASSES**2).view(CLASSES, CLASSES) / len(pairs)
    return {"loss": cross_entropy(logits, masks, CLASS_WEIGHTS.to(job.device)), "confusion": confusion}


def mean_iou(confusion):
    return (confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())).nanmean()


config = yaml.safe_load(Path(sys.argv[1] if sys.argv[1:] else HERE / "config.yaml").read_bytes())
table = np.loadtxt(DATA / "data/digits.csv.gz", delimiter=",")
training = perdure.Loader(PaintedDigits(table[300:], "china.jpg"), config["global_batch_size"], shuffle=True)
held_out = perdure.Loader(PaintedDigits(table[:300], "china.jpg"), 100)

job = perdure.init()
torch.manual_seed(config["seed"])
model = Segmenter(job, config["width"])
optimizer = torch.optim.AdamW(model.network.parameters())
meters = job.meters()
job.track(model=model.network, optimizer=optimizer)
job.record(config, files=[HERE / "model.py"])
wandb = job.log_to(perdure.WandB(config=config, **config["wandb"]))
wandb.use(lambda run: run.watch(model.network, log_freq=config["validate_every"]))

for batch in job.steps(training, total=config["iterations"]):
    optimizer.param_groups[0]["lr"] = rate = learning_rate(job.step)
    optimizer.zero_grad()
    scores = score(batch)
    job.backward(scores["loss"])
    optimizer.step()
    job.log(loss=scores["loss"], learning_rate=rate)
    meters.add(confusion=scores["confusion"])

    if (job.step + 1) % config["validate_every"] == 0:
        validation = mean_iou(job.validate(held_out, score)["confusion"])
        job.log(training_iou=mean_iou(meters.take()["confusion"]), validation_iou=validation)
        model.best.update(validation)

if job.rank == 0 and model.best.step:
    summary = f"best mean IoU {model.best.score:.3f}, at iteration {model.best.step}"
    wandb.use(lambda run: run.alert(title="Training has finished", text=summary))
    print(summary)
