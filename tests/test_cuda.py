import os

import pytest
import torch

from tests.support.launch import CLASSIFIER, Fault

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_a_job_on_gpus_starts_warm_and_resumes_exactly(host):
    ranks = min(3, torch.cuda.device_count())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(ranks))))
    env = {"CUDA_VISIBLE_DEVICES": visible, "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    host.run(CLASSIFIER, ranks=ranks, env=env)
    clean = host.digests()

    host.run("--fresh", CLASSIFIER, ranks=ranks, env=env, faults=[Fault("step", 3), Fault("validation", 14)])
    assert host.digests() == clean
    assert [event["warm"] for event in host.events("GenerationStarted")] == [True] * 3
