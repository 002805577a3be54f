"""Whole scripts under Accelerate and Fabric: ported in five lines, killed, and compared with the unported script."""

import re

import pytest

from perdure.faults import Fault
from tests.support.launch import PERDURE, TESTS

EXAMPLE = TESTS.parent / "examples/accelerate_loop/train.py"

FABRIC = """
import hashlib

import lightning
import perdure  # changed
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
job = perdure.init()  # changed
fabric.seed_everything(0)
model = nn.Sequential(nn.Dropout(0.1), nn.Linear(8, 1))
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 0.05))
dataset = TensorDataset(inputs := torch.randn(184, 8), inputs.sum(1, keepdim=True))
train = fabric.setup_dataloaders(DataLoader(dataset, 4, shuffle=True))
job.track(model=model, optimizer=optimizer)  # changed
for epoch in job.epochs(4):  # changed
    for index, (x, y) in enumerate(job.steps(train), job.step_in_epoch):  # changed
        with fabric.no_backward_sync(model, enabled=index % 2 == 0):
            fabric.backward(nn.functional.mse_loss(model(x), y))
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
weights = nn.utils.parameters_to_vector(model.parameters()).detach()
fabric.print(f"weights {hashlib.sha256(weights.numpy()).hexdigest()[:16]}")
"""

ACCELERATE = EXAMPLE.read_text()
STATEFUL = ACCELERATE.replace("import Accelerator", "import Accelerator, DataLoaderConfiguration").replace(
    "Accelerator(", "Accelerator(dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True), "
)
SCRIPTS = {"accelerate": ACCELERATE, "stateful": STATEFUL, "fabric": FABRIC}


def unported(text):
    assert text.count("# changed") == 5
    text = re.sub(r"(?m)^(import perdure|job = |job\.track).*\n", "", text)
    text = re.sub(r"job\.steps\((\w+)\)(, job\.step_in_epoch)?", r"\1", text).replace("job.epochs", "range")
    assert "job" not in text
    return text


@pytest.mark.soak
@pytest.mark.parametrize("name", SCRIPTS)
def test_kills_change_nothing_of_the_unported_scripts_result(host, name):
    host.write("before.py", unported(SCRIPTS[name]))
    host.write("after.py", SCRIPTS[name])
    before = host.run_unported("before.py").output
    # An epoch has 23 steps. These are inside an accumulation, after an epoch's last step, and in mid-epoch.
    faults = [Fault("after step", 6, 1), Fault("after step", 22, 0), Fault("before step", 54, 1)]
    after = host.run("after.py", ranks=2, faults=faults).output
    assert len(host.events("Restarting")) == 3 and "not exact" not in after
    assert re.search(r"weights \w+", before)[0] in after


@pytest.mark.soak
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", SCRIPTS)
def test_each_passes_the_drill(host, name):
    host.write("train.py", SCRIPTS[name])
    drill = host.launch(*PERDURE, "drill", "--nproc-per-node=2", "train.py")
    assert drill.process.wait() == 0 and "PASSED" in drill.output, drill.output


@pytest.mark.soak
def test_the_example_learns_through_a_kill(host):
    output = host.run(EXAMPLE, ranks=1, faults=[Fault("after step", 50, 0)]).output
    assert "resumed at step" in output and "not exact" not in output
    assert float(re.search(r"epoch 3: accuracy (\S+)", output)[1]) > 0.9
