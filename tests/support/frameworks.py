"""Scripts for Lightning and Hugging Face's Trainer. Only the fork server imports them, for that takes seconds."""

import gc
import os
import sys
import warnings

import lightning.pytorch  # noqa: F401
import pytorch_lightning  # noqa: F401
import torch
import torchmetrics
import transformers
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchmetrics.classification import BinaryPrecision, BinaryRecall
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import perdure
from tests.support import forked

X = torch.randn(26, 3, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(X, X.sum(1, keepdim=True))

gc.freeze()  # or every process that is forked from here would go through all of this at each collection


def as_under_torchrun(job):
    place = {"RANK": job.rank, "LOCAL_RANK": job.rank, "WORLD_SIZE": job.world_size, "LOCAL_WORLD_SIZE": job.world_size}
    os.environ.update({name: str(value) for name, value in place.items()}, TORCHELASTIC_RUN_ID="test")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", OMP_NUM_THREADS="1")  # the group exists already
    warnings.simplefilter("ignore")
    sys.stdout = sys.stderr


def regressor(pl, dropout, on_step):
    class Regressor(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 1))
            self.error = torchmetrics.MeanAbsoluteError()
            self.signs = torchmetrics.MetricCollection([BinaryPrecision(), BinaryRecall()])  # which share their state

        def training_step(self, batch):
            forked.point("step", self.trainer.fit_loop.total_batch_idx)
            on_step(self.trainer.fit_loop.total_batch_idx)
            x, y = batch["first"] if isinstance(batch, dict) else batch
            self.error(output := self.net(x), y)
            self.log("loss", loss := mse_loss(output, y), on_epoch=True, sync_dist=True)
            self.log("error", self.error, on_step=False, on_epoch=True)
            self.signs.update((output > 0).long(), (y > 0).long())
            return loss

        def validation_step(self, batch):
            self.log("held_out", mse_loss(self.net(batch[0]), batch[1]), sync_dist=True)
            self.log("worse", float(self.global_step))

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.05)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
            decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
            return [optimizer], [{"scheduler": plateau, "monitor": "error"}, {"scheduler": decay, "interval": "step"}]

    torch.manual_seed(0)
    return Regressor()


def fit(job, package="lightning.pytorch", loader="plain", protected=True, dropout=0.2, patience=99, **options):
    """The weights, the counters and the metrics that the trainer ends with."""
    as_under_torchrun(job)
    pl, signal_at = sys.modules[package], options.pop("signal_at", None)
    model = regressor(pl, dropout, lambda step: step == signal_at and job.rank == 0 and os.kill(os.getpid(), 15))
    loaders = {
        "plain": lambda: DataLoader(DATA, 3, shuffle=True),
        "global": lambda: perdure.Loader(DATA, 5, shuffle=True),
        "unsized": lambda: DataLoader(Streamed([DATA[index] for index in range(14)]), 3),
        "several": lambda: {"first": DataLoader(DATA, 3), "second": DataLoader(DATA, 5)},
    }
    crashing = pl.callbacks.LambdaCallback(on_train_epoch_end=lambda it, _: forked.point("epoch", it.current_epoch))
    callbacks = [crashing, pl.callbacks.EarlyStopping("worse", patience=patience)]
    callbacks += [perdure.LightningCallback()] * protected
    callbacks += [pl.callbacks.EMAWeightAveraging(decay=0.5)] if options.pop("average", False) else []
    fitting = {"ckpt_path": options.pop("ckpt_path", None)}
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=job.world_size,
        strategy="ddp" if job.world_size > 1 else "auto",
        callbacks=callbacks,
        default_root_dir=job.run_dir,
        **{"max_epochs": 3, "logger": False, "log_every_n_steps": 1} | options,
    )
    trainer.fit(model, loaders[loader](), DataLoader(DATA, 7), **fitting)
    metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
    metrics |= {name: value.item() for name, value in model.signs.compute().items()}
    weights = torch.cat([parameter.flatten() for parameter in model.parameters()]).tolist()
    return weights, trainer.global_step, trainer.current_epoch, metrics


def fit_twice(job):
    return [fit(job, max_epochs=1), fit(job, max_epochs=2, dropout=0.5)]


class Crashing(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        forked.point("step", state.global_step)

    def on_epoch_end(self, args, state, control, **_):
        forked.point("epoch", state.global_step)


class Streamed(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def train_gpt(job, protected=True, streamed=False, **options):
    as_under_torchrun(job)
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2))
    texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(20, (38, 8))]
    settings = {"num_train_epochs": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {"logging_steps": 3, "eval_strategy": "epoch", "save_strategy": "no", "warmup_steps": 2}
    arguments = TrainingArguments(job.run_dir / "out", use_cpu=True, **{"learning_rate": 0.01} | settings | options)
    trainer = Trainer(
        model,
        arguments,
        train_dataset=Streamed(texts) if streamed else texts,
        eval_dataset=texts[:6],
        callbacks=[Crashing()],
    )
    if protected:
        trainer.add_callback(perdure.HuggingFaceCallback(trainer))
    trainer.train()
    history = [(entry["step"], entry.get("loss"), entry.get("eval_loss")) for entry in trainer.state.log_history]
    return forked.bits(model), history
