"""Whole pipeline jobs under a daemon: kills, the drill and the example."""

import pytest
from safetensors.torch import load_file

from perdure.faults import Fault
from tests.support.launch import IMPORTS, PERDURE, SCRIPTS, TESTS

SCRIPT = SCRIPTS / "pipeline.py"
EXAMPLE = TESTS.parent / "examples" / "pipeline" / "train.py"


@pytest.mark.soak
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_killed_pipeline_ends_as_the_unported_script_does_under_torchrun(host, ranks):
    host.run_unported(SCRIPT, ranks=ranks, env=IMPORTS | {"UNPORTED": "1"})
    clean = host.digests()
    for path in host.folder.glob("digest-*"):
        path.unlink()
    faults = [Fault("after the update", 1), Fault("end of epoch", 0, rank=1), Fault("third micro-batch", 4, ranks - 1)]
    host.run(SCRIPT, ranks=ranks, faults=faults, env=IMPORTS)
    assert host.digests() == clean and len(clean) == ranks
    assert [event["tier"] for event in host.events("Resumed")] == ["memory"] * 3


@pytest.mark.soak
def test_the_example_passes_the_drill(host):
    assert "PASSED" in host.launch(*PERDURE, "drill", "--nproc-per-node=2", "--steps=8", EXAMPLE).finish().output


@pytest.mark.soak
def test_the_example_learns_through_a_kill_and_a_change_of_stages_and_exports_the_whole_model(host):
    host.run(EXAMPLE, "--steps=20", ranks=4, faults=[Fault("mid snapshot", 10, rank=3)])
    assert "resumed at step 20" in host.run(EXAMPLE, "--steps=40", "--stages=4", ranks=4).output
    losses = host.logged()["loss"]
    assert list(losses) == list(range(1, 41)) and losses[40] < losses[21] < losses[1] - 1
    host.launch(*PERDURE, "checkpoints", "export", "run", "model.safetensors").finish()
    modules = {".".join(key.split(".")[:2]) for key in load_file(host.folder / "model.safetensors")}
    assert modules == {"embed.weight", "place.weight", "head.weight", "head.bias", *(f"layers.{i}" for i in range(4))}
