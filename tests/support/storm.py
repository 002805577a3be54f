"""A seeded series of faults, of every kind, against one job on several hosts."""

import random
import sched
import signal
import time
from contextlib import suppress

import psutil

from tests.support.copies import WATCHED, stable_step
from tests.support.launch import IMPORTS, wait_for

FLAGS = ["--checkpoint-dir=s3://bucket/run", "--checkpoint-every=2s", "--max-restarts=9999"]
TIMEOUTS = ["--hang-timeout=3", "--startup-timeout=20"]  # a hang can strike in the first step after a restart too
FEWEST, MOST = 2, 4  # daemons, of which three have a seat
WEIGHTS = {
    "kill_worker": 30,
    "raise_in_worker": 10,
    "kill_during_recovery": 12,
    "terminate_worker": 4,
    "hang_worker": 3,
    "freeze_worker": 3,
    "kill_fork_server": 2,
    "freeze_host": 4,
    "kill_host": 3,
    "kill_host_during_recovery": 2,
    "kill_daemon": 2,
    "drain": 3,
    "join": 12,
    "stop_etcd": 3,
    "stop_storage": 3,
}
# These can strike at any moment, and so can come second in a pair. Most pairs should catch a recovery half done.
SECOND_WEIGHTS = {
    "kill_any_worker": 6,
    "kill_host": 5,
    "kill_daemon": 2,
    "drain": 2,
    "freeze_host": 2,
    "join": 6,
    "stop_etcd": 1,
    "stop_storage": 1,
}
LOSSES = "kill_host", "kill_daemon", "drain", "freeze_host"  # at most one of these at a time
PAIRED, LONGEST_GAP = 0.4, 3.0  # the share of faults that a second follows, and within how many seconds


class Storm:
    """The seed settles each fault's kind, host and length. Where in a step it strikes is up to the machine."""

    def __init__(self, cluster, minio, seed, script, *arguments, flags=()):
        self.cluster, self.minio, self._flags = cluster, minio, flags
        self._job = {"script": script, "arguments": arguments, "env": IMPORTS | minio.env, "wrapper": WATCHED}
        self._later = sched.scheduler()
        self.dice = random.Random(seed)
        self.hosts = []  # the first is never ended, so that whatever it leaks adds up
        self._draining = []
        self._frozen = None
        for _ in range(3):
            self.join()
        self.await_progress()

    def strike(self):
        """Inflict the next fault, or pair of faults, and see the job get past it. Returns their kinds."""
        kinds = [first := self._inflict(WEIGHTS)]
        if self.dice.random() < PAIRED:
            barred = LOSSES if first.startswith(LOSSES) else (first,) if first.startswith("stop_") else ()
            gap = LONGEST_GAP * self.dice.random() ** 2  # a recovery takes under a second
            self._later.enter(gap, 0, lambda: kinds.append(self._inflict(SECOND_WEIGHTS, barred)))
        self._later.run()
        self.await_progress()
        return kinds

    def await_progress(self):
        """Until the job is further on than it has ever been, and has been copied to peers since."""

        def furthest():
            assert all(run.process.poll() is None for run in self.hosts), "a daemon has ended"
            return max((place["step"] for place in map(self.cluster.place_of, self.cluster.runs) if place), default=0)

        self.cluster.wait_until(lambda: all(run.process.poll() is not None for run in self._draining))
        goal = furthest() + 3
        self.cluster.wait_until(lambda: furthest() >= goal and stable_step(self.cluster.host) >= goal)

    def end(self):
        assert {run.process.returncode for run in self._draining} <= {143, -signal.SIGTERM}
        for run in self.hosts:  # or one that is still starting would launch the job again
            run.wait_for_output("resumed (in place )?at step|starting the (new )?run|spare")
        self.cluster.host.write("enough", "")
        for run in self.hosts:
            run.finish()

    def kill_worker(self):
        self._signal_worker(signal.SIGKILL)

    def kill_any_worker(self):
        """Whatever it is doing, if there is one."""
        if started := self._started():
            with suppress(psutil.NoSuchProcess, IndexError):  # its ranks may all be absent
                psutil.Process(self._pick(started).events("GenerationStarted")[-1]["pids"][-1]).kill()

    def terminate_worker(self):
        self._signal_worker(signal.SIGTERM)

    def freeze_worker(self):
        self._order("freeze")

    def raise_in_worker(self):
        self._order("raise")

    def hang_worker(self):
        self._order("sleep")

    def kill_fork_server(self):
        self._order("kill fork server")

    def kill_during_recovery(self):
        run = self._signal_worker(signal.SIGKILL)
        time.sleep(0.4 * self._pause)
        for pid in run.events("GenerationStarted")[-1]["pids"]:
            with suppress(psutil.NoSuchProcess):
                psutil.Process(pid).kill()

    def freeze_host(self):
        """For less than its lease, or for more."""
        run = self._pick(self.hosts)
        run.signal_all(signal.SIGSTOP)
        self._frozen = run
        self._later.enter(4 * self._pause, 0, self._thaw)

    def kill_host(self):
        self._leaver().kill()

    def kill_host_during_recovery(self):
        self._signal_worker(signal.SIGKILL)
        time.sleep(0.2 * self._pause)
        self.kill_host()

    def kill_daemon(self):
        (run := self._leaver()).process.kill()
        run.process.wait()
        wait_for(lambda: not run.processes())

    def drain(self):
        self._draining.append(self._leaver())
        self._draining[-1].process.terminate()

    def join(self):
        standby = ["--standby"] * (len(self.cluster.runs) % 2 == 0)
        flags = [*FLAGS, *TIMEOUTS, *self._flags, "--exclude-after=0", *standby]
        self.hosts.append(self.cluster.start("2:3", *flags, ranks=self.dice.choice([1, 1, 2]), **self._job))

    def stop_etcd(self):
        self._outage(self.cluster.etcd)

    def stop_storage(self):
        self._outage(self.minio)

    def _inflict(self, weights, barred=()):
        barred += {FEWEST: ("kill_host", "kill_daemon", "drain"), MOST: ("join",)}.get(len(self.hosts), ())
        kinds = [kind for kind in weights if not kind.startswith(barred)]
        (kind,) = self.dice.choices(kinds, [weights[kind] for kind in kinds])
        self._chance, self._pause = self.dice.random(), self.dice.random()
        print(f"{time.strftime('%X')} {kind}, among the daemons {[run.process.pid for run in self.hosts]}", flush=True)
        getattr(self, kind)()
        return kind

    def _outage(self, server):
        server.kill()
        if self._chance < 0.5:
            self._later.enter(2 * self._pause, 0, self.kill_any_worker)
        self._later.enter(4 * self._pause, 1, server.start)

    def _thaw(self):
        self._frozen.signal_all(signal.SIGCONT)
        self._frozen = None

    def _started(self):
        """The hosts that have trained, and can answer."""
        return [run for run in self.hosts if self.cluster.place_of(run) and run is not self._frozen]

    def _pick(self, among):
        return among[int(self._chance * len(among))]

    def _leaver(self):
        self.hosts.remove(run := self._pick(self.hosts[1:]))
        return run

    def _training_host(self):
        def training():
            return [run for run in self._started() if run.progress()["state"] == "training"]

        return self._pick(self.cluster.wait_until(training))

    def _signal_worker(self, number):
        while True:  # a join may have ended the generation just now
            run = self._training_host()
            with suppress(psutil.NoSuchProcess, IndexError):
                psutil.Process(run.events("GenerationStarted")[-1]["pids"][-1]).send_signal(number)
                return run

    def _order(self, action):
        order = self.cluster.host.folder / f"order-{self._training_host().process.pid}"
        self.cluster.host.write("next-order", action).replace(order)
        self.cluster.wait_until(lambda: not order.exists())
