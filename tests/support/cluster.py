"""Several real daemons in one folder, as hosts that share a file system."""

import json
import re

from tests.support.launch import PERDURE, SCRIPTS, wait_for

TALLY = SCRIPTS / "tally.py"


class Cluster:
    def __init__(self, host, etcd=None):
        self.host = host
        self.etcd = etcd
        self.rendezvous = ["--rdzv-backend=etcd-v3", f"--rdzv-endpoint={etcd.endpoint}"] if etcd else []
        self.runs = []

    def start(self, nnodes, *flags, script=TALLY, arguments=(), ranks=1, conf="", wrapper=(), env=None, **options):
        words = [f"--nnodes={nnodes}", f"--nproc-per-node={ranks}", "--run-dir=run", "--snapshot-every=1"]
        words += ["--http-port=0", *self.rendezvous, f"--rdzv-conf=ttl=2,last_call_timeout=1{conf and ','}{conf}"]
        # A host with one rank would get all cores, and sums differ with the number of threads.
        env = {name: value for name, value in ({"OMP_NUM_THREADS": "1"} | (env or {})).items() if value is not None}
        run = self.host.launch(*wrapper, *PERDURE, "run", *words, *flags, script, *arguments, env=env, **options)
        self._place_file(run).unlink(missing_ok=True)  # in a long storm, an ended daemon may have had this pid
        self.runs.append(run)
        return run

    def start_many(self, count, nnodes, *flags, **options):
        return [self.start(nnodes, *flags, **options) for _ in range(count)]

    def wait_until(self, condition):
        try:
            return wait_for(condition, 60)
        except AssertionError:
            raise AssertionError("\n\n".join(run.output for run in self.runs)) from None

    def wait_for_training(self, runs, world_size=None):
        """Until `runs` have made ten more steps together, over an epoch's end. Returns them in order of rank."""
        world_size = world_size or len(runs)

        def steps_made():
            places = [self.place_of(run) for run in runs]
            together = all(place and place["world_size"] == world_size for place in places)
            return min(place["step"] for place in places) if together else 0

        first = self.wait_until(steps_made)
        self.wait_until(lambda: steps_made() >= first + 10)
        return sorted(runs, key=lambda run: self.place_of(run)["rank"])

    def place_of(self, run):
        path = self._place_file(run)
        return json.loads(path.read_text()) if path.exists() else None

    def finish(self, runs):
        """End the tally, and check that it has each sample once in each epoch."""
        (self.host.folder / "enough").touch()
        for run in runs:
            run.finish()
        tally = json.loads((self.host.folder / "tally").read_text())
        assert tally and all(epoch == [1] * 30 for epoch in tally)

    def steps_redone(self):
        steps = self.host.steps()
        return len(steps) - len(set(steps))

    def events(self, kind):
        """From every host's journal."""
        lines = [line for path in self.host.run_dir.glob("events/*") for line in path.read_text().splitlines()]
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def _place_file(self, run):
        return self.host.folder / f"place-{run.process.pid}"


def failures_told_by(run):
    return re.findall(r"^perdure: (.*rank \d+.* at step .*)$", run.output, re.MULTILINE)
