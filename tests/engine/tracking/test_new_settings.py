"""`--on-changed-settings apply`: from the resume on, each step has the rate that the new script would give it."""

import shutil
from argparse import Namespace

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from perdure.errors import UsageError
from perdure.faults import Fault
from tests.engine.frameworks.test_frameworks import script
from tests.engine.tracking.test_restoring_in_place import nested, setting_the_rate
from tests.support import step_logs
from tests.support.forked import point
from tests.support.in_place import IN_PLACE
from tests.support.launch import CLASSIFIER

APPLY = {"PERDURE_ON_CHANGED_SETTINGS": "apply"}
SCHEDULES = {
    "none": lambda optimizer, length: None,
    "cosine": lr_scheduler.CosineAnnealingLR,
    "nested": nested,
    "one cycle": lambda optimizer, length: lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], length),
    "function": lambda optimizer, length: lr_scheduler.LambdaLR(optimizer, lambda step: min(step, 1 - step / length)),
    "plateau": lambda optimizer, length: lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1),
}


def scheduled(job, schedule, late, lr, length, total, decay=0.0):
    """The rates and weight decays of each step. With `late`, the scheduler is made after the optimizer is tracked."""
    model, used = nn.Linear(4, 2), []
    groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": lr / 2}]
    optimizer = torch.optim.AdamW(groups, lr, weight_decay=decay)
    job.track(model=model, used=used, **{"optimizer": optimizer} if late else {})
    scheduler = SCHEDULES[schedule](optimizer, length)
    job.track(**{} if late else {"optimizer": optimizer}, **{"scheduler": scheduler} if scheduler else {})
    for step in job.steps(total=total):
        point("step", step)
        used.append([value for group in optimizer.param_groups for value in (group["lr"], group["weight_decay"])])
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        if scheduler:
            scheduler.step(*[1.0] * (schedule == "plateau"))
    return used


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("change", [{"lr": 0.025, "decay": 0.5}, {"length": 20}], ids=["rate", "length"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_new_settings_hold_from_the_resume_on_and_through_later_failures(forked, schedule, change, late):
    old = {"schedule": schedule, "late": late, "lr": 0.1, "length": 10, "env": APPLY, "compared": True}
    (expected,) = forked.run(scheduled, run_dir="clean", total=9, **old | change)
    (before,) = forked.run(scheduled, total=5, **old)
    forked.run(scheduled, total=9, crash_at=("step", 7), **old | change)
    matters = before != expected[:5]
    assert ("from step 5 on, the script's new settings hold" in forked.output) == matters
    assert forked.run(scheduled, total=9, **old | change) == [before + expected[5:]]
    assert "new settings" not in forked.output and step_logs.DIVERGED not in forked.output


def test_without_the_flag_the_notice_names_it(forked):
    options = {"schedule": "cosine", "late": False, "length": 10}
    forked.run(scheduled, lr=0.1, total=2, **options)
    assert forked.run(scheduled, lr=0.2, total=4, **options) == forked.run(
        scheduled, run_dir="clean", lr=0.1, total=4, **options
    )
    forked.run(scheduled, lr=0.2, total=5, **options)
    assert "the saved state wins, unless you give --on-changed-settings=apply" in forked.output


def test_a_schedule_that_has_become_too_short_is_refused(forked):
    options = {"schedule": "one cycle", "late": False, "lr": 0.1, "env": APPLY}
    forked.run(scheduled, length=20, total=12, **options)
    with pytest.raises(UsageError, match="with its new settings, scheduler cannot reach its step 12"):
        forked.run(scheduled, length=8, total=13, **options)


def test_a_rate_that_is_set_after_track_is_applied_once(forked):
    forked.run(setting_the_rate, rate=0.4, total=2)
    assert forked.run(setting_the_rate, rate=0.8, total=3, env=APPLY) == [0.4]
    assert forked.run(setting_the_rate, rate=0.8, total=4, env=APPLY) == [0.2]


def in_stages(job, lr, total):
    optimizer, used = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr), []
    job.track(optimizer=optimizer, used=used)
    for name, steps in (("first", 2), ("second", total)):
        for _ in job.steps(total=steps, name=name):
            used.append(optimizer.param_groups[0]["lr"])
        optimizer.param_groups[0]["lr"] /= 4
    return used


def test_a_rate_that_the_script_lowers_between_stages_is_neither_lowered_again_nor_overwritten(forked):
    forked.run(in_stages, lr=1.0, total=1)
    assert forked.run(in_stages, lr=1.0, total=2, env=APPLY) == [[1, 1, 0.25, 0.25]] and "lr" not in forked.output
    assert forked.run(in_stages, lr=2.0, total=3, env=APPLY) == [[1, 1, 0.25, 0.25, 0.25]]
    assert "optimizer's lr is set anew, but training has changed it" in forked.output


def in_turns(job, lr, total):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr)
    cosine, warm = lr_scheduler.CosineAnnealingLR(optimizer, 20), lr_scheduler.LinearLR(optimizer, total_iters=3)
    job.track(optimizer=optimizer, warm=warm, cosine=cosine)
    for step in job.steps(total=total):
        optimizer.step()
        (warm if step < 3 else cosine).step()
    return optimizer.param_groups[0]["lr"]


def test_schedulers_that_take_turns_go_on_from_a_rate_that_is_scaled(forked):
    forked.run(in_turns, lr=0.1, total=8)
    expected = forked.run(in_turns, run_dir="clean", lr=0.2, total=10)
    assert forked.run(in_turns, lr=0.2, total=10, env=APPLY) == pytest.approx(expected)


def test_a_failure_applies_nothing(host):
    text = """
        import time, perdure
        job = perdure.init()
        job.track(run=(run := {"began": time.time()}))
        for step in job.steps(total=6):
            print("began", run["began"])
    """
    run = host.run(
        "--on-changed-settings=apply", host.write("train.py", text), ranks=1, faults=[Fault("after step", 3)]
    )
    assert len({line for line in run.output.splitlines() if line.startswith("began")}) == 1
    assert "the saved state wins until the next launch or roll-back" in run.output


def configured(job, lr, best, total):
    settings, state = Namespace(optimizer={"lr": lr}), {"best": best}
    job.track(settings=settings, state=state)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], settings.optimizer["lr"])
    job.track(optimizer=optimizer)
    for _ in job.steps(total=total):
        state["best"] += 1
    return settings.optimizer["lr"], optimizer.param_groups[0]["lr"], state["best"]


def test_a_tracked_config_takes_new_values_but_tracked_state_does_not(forked):
    forked.run(configured, lr=0.1, best=0, total=2)
    assert forked.run(configured, lr=0.5, best=100, total=3, env=APPLY) == [(0.5, 0.5, 3)]
    assert "state's best is set anew, but training has changed it" in forked.output


@pytest.mark.soak
def test_hugging_faces_trainer_takes_a_new_rate_and_a_new_length(forked):
    options = {"name": "train_gpt", "eval_strategy": "no", "logging_steps": 1, "env": APPLY}
    forked.run(script, run_dir="clean", max_steps=12, learning_rate=0.001, **options)
    forked.run(script, max_steps=4, **options)
    forked.run(script, max_steps=12, learning_rate=0.001, **options)
    rates, expected = (list(forked.logged(run)["learning_rate"].values()) for run in ("run", "clean"))
    assert rates[4:] == expected[4:] and rates[:4] != expected[:4]


@pytest.mark.parametrize("flags", [[], pytest.param([IN_PLACE], marks=pytest.mark.soak)], ids=str)
def test_the_change_is_recorded_and_a_failure_right_after_it_changes_no_bit(host, flags):
    host.run(*flags, CLASSIFIER, faults=[Fault("step", 9, do="preempt")], code=143, ranks=2)
    shutil.copytree(host.run_dir, host.folder / "copy")
    flags, options = [*flags, "--on-changed-settings=apply"], {"env": {"LR": "0.02"}, "ranks": 2}
    host.run(*flags, "--run-dir=copy", CLASSIFIER, **options)
    clean = host.digests()
    (host.folder / "fault-0").unlink()
    host.run(*flags, CLASSIFIER, faults=[Fault("step", 10, rank=1)], **options)
    assert host.digests() == clean
    assert "optimizer's lr goes from 0.01 to 0.02" in host.command("status", "run")
    assert [change["step"] for change in host.status()["changes"]] == [10]
