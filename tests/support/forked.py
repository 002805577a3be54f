"""Running a function as a whole script, in real processes that start in milliseconds and have no daemon."""

import atexit
import faulthandler
import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist

import perdure
from perdure.errors import UsageError
from tests.support import fake_gpu, step_logs
from tests.support.launch import PATIENCE, logged_in

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "torch._dynamo",
        "perdure.engine.job",
        "torchdata.stateful_dataloader",
        "pytest",
        "hypothesis.strategies",
        "tests.support.sharding",
        "tests.support.stream_scripts",
        "tests.support.frameworks",
        "tests.support.tuning_scripts",
    ]
)

_crash_at = None
_passed = Counter()


class Crash(Exception):
    pass


def point(*label):
    """A place where the script can be made to crash. On the way out, each rank saves its newest snapshot."""
    if label == _crash_at:
        raise Crash
    _passed[label] += 1


class Forked:
    def __init__(self, folder):
        self.folder = folder
        self.run_dir = folder / "run"
        self.output = ""
        self.patience = PATIENCE
        self.points = Counter()  # how often rank 0 has passed each
        self._launches = itertools.count()

    def run(self, script, *, ranks=1, crash_at=None, run_dir="run", env=None, exact=False, compared=False, **arguments):
        """Each rank's result of `script(job, **arguments)`. A UsageError in the script is raised here.

        With `compared`, the resume check compares its steps with those of earlier such launches, as under a daemon.
        """
        scratch = self.folder / f"launch-{next(self._launches)}"
        scratch.mkdir()
        env = {"PERDURE_SNAPSHOT_EVERY": "1", "CUDA_VISIBLE_DEVICES": ""} | (env or {})
        run_dir = run_dir and self.folder / run_dir
        env |= {"TEST_STEP_LOGS": f"{run_dir}-steps"} if compared else {}
        processes = [
            CONTEXT.Process(target=_main, args=(script, arguments, rank, ranks, crash_at, run_dir, scratch, env, exact))
            for rank in range(ranks)
        ]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(self.patience)
                if process.is_alive():  # have its stacks in the output
                    os.kill(process.pid, signal.SIGRTMIN)
                    process.join(1)
        finally:
            for process in processes:
                process.kill()
        self.output = (scratch / "output").read_text()
        assert [process.exitcode for process in processes] == [0] * ranks, self.output
        results, points = zip(*(pickle.loads((scratch / str(rank)).read_bytes()) for rank in range(ranks)), strict=True)
        self.points.update(points[0])
        if refusal := next((result for result in results if isinstance(result, UsageError)), None):
            raise refusal
        assert all(isinstance(result, Crash) == (crash_at is not None) for result in results), self.output
        return list(results)

    def logged(self, run_dir="run"):
        return logged_in(self.folder / run_dir)

    def assert_exact(self, script, *, only=None, **options):
        """Crash one run at every point in turn, and require the result of a run that never crashed. Returns that."""
        clean = self.run(script, run_dir="clean", **options)
        labels = [label for label in self.points if only is None or label in only]
        assert labels
        self.points.clear()
        for label in labels:
            self.run(script, crash_at=label, compared=True, **options)
            assert step_logs.DIVERGED not in self.output
        assert self.run(script, compared=True, **options) == clean
        assert "resumed at step" in self.output and step_logs.DIVERGED not in self.output
        return clean


def bits(*things):
    """Modules and tensors as plain bytes, to be compared."""
    tensors = [
        t for thing in things for t in (thing.state_dict().values() if hasattr(thing, "state_dict") else [thing])
    ]
    return [tensor.detach().cpu().numpy().tobytes() for tensor in tensors]


def _main(script, arguments, rank, ranks, crash_at, run_dir, scratch, env, exact):
    global _crash_at
    _crash_at = crash_at
    with (scratch / "output").open("a") as output:
        os.dup2(output.fileno(), 2)
    faulthandler.register(signal.SIGRTMIN, file=2)
    os.environ.update(env)
    if logs := env.get("TEST_STEP_LOGS"):
        step_logs.keep_in(f"{logs}-{rank}")
    multiprocessing.set_start_method("fork", force=True)
    sys.argv = ["script"]
    torch.set_num_threads(1)
    fake_gpu.install_if_asked()
    torch.manual_seed(rank)
    if ranks > 1:
        dist.init_process_group("gloo", store=dist.FileStore(str(scratch / "store")), rank=rank, world_size=ranks)
    try:
        result = script(perdure.init(run_dir=run_dir, exact=exact), **arguments)
    except (Crash, UsageError, SystemExit) as error:
        result = error.with_traceback(None)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    atexit._run_exitfuncs()  # multiprocessing would skip them
    Path(scratch / str(rank)).write_bytes(pickle.dumps((result, _passed)))
