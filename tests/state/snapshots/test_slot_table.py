"""Whatever the order of snapshots, copies, layout changes, restarts, joins and the loss of any one host, a whole,
finite and recent state can be assembled."""

import pytest

from perdure.daemon.rendezvous import holdings, origins
from perdure.state.snapshots.records import Files, Label, Part, Share, Slot, SnapshotId
from perdure.state.snapshots.slot_table import SlotTable
from tests.support.slot_simulation import Job, Worker

SEEDS, TURNS = 60, 1000


def simulate(seeds, **options):
    losses = 0
    for seed in seeds:
        job = Job(seed, **options)
        try:
            job.run(TURNS)
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
        losses += job.losses
    assert losses > len(seeds)


def test_no_order_of_events_loses_state():
    simulate(range(SEEDS))


def test_no_state_is_lost_when_healthy_hosts_become_spares():
    simulate(range(SEEDS // 3), multiple=2)


@pytest.mark.parametrize("limits", [[2], [2, 4, 3]])
def test_no_state_is_lost_when_memory_is_short(limits):
    simulate(range(SEEDS), limits=limits)


@pytest.mark.soak
@pytest.mark.timeout(900)  # it takes two minutes of a core, which other tests share
def test_no_order_of_many_more_events_loses_state():
    simulate(range(SEEDS, 30 * SEEDS))
    simulate(range(SEEDS, 10 * SEEDS), multiple=2)
    simulate(range(SEEDS, 10 * SEEDS), limits=[2, 3])


def only_the_origin(_holdings, _seats, origin):
    return origin.id


def only_this_generation(table, write_tasks=holdings.write_tasks_without_a_plan):
    return (
        (id, write_task)
        for id, write_task in write_tasks(table)
        if table.own_files(id) and table.get(id).part is table.part
    )


def prepare_in_silence(worker, slots):
    for slot in slots:
        worker.destroy(slot)


def drop_a_copy_before_the_next_arrives(_job, peer, _stable, id):
    peer.table.stabilize(id)


def promote_once_this_host_has_copied(_job, workers):
    for worker in workers:
        if not any(each.copying for each in worker.host.workers):
            worker.table.promote()


@pytest.mark.parametrize(
    ("owner", "name", "fault", "complaint"),
    [
        (origins, "fallback", only_the_origin, "back too far|no snapshot is whole"),
        (holdings, "write_tasks_without_a_plan", only_this_generation, "without a plan"),
        (Worker, "prepare", prepare_in_silence, "does not hold what the table says"),
        (Job, "make_room", drop_a_copy_before_the_next_arrives, "back too far|without a plan"),
        (Job, "promote", promote_once_this_host_has_copied, "differ on the candidate"),
    ],
    ids=lambda value: value.__name__ if callable(value) and not isinstance(value, type) else "",
)
def test_the_simulation_finds_a_fault_that_is_put_in(monkeypatch, owner, name, fault, complaint):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError, match=complaint):
        simulate(range(SEEDS))


def test_an_origin_that_lacks_a_lost_hosts_ranks_does_not_replace_the_last_whole_snapshot():
    """A smaller DDP group can go on from it, but a job that gave up before its next step would have nothing to save."""
    whole, origin, next_one = SnapshotId(0, 1, 1), SnapshotId(0, 2, 2), SnapshotId(1, 3, 3)
    table = SlotTable([[Slot(2 * slot, 2 * slot + 1) for slot in range(4)]])
    for slot, id in enumerate([whole, origin]):
        table.fill(Share(Label(id, 2), slot, 0.0))
    table.receive(Files(Label(whole, 2), [], {1: 99}))
    table.begin(0, Part(0, 1), origin, whole, whole=False)
    table.promote()
    assert table.files(whole).own == {0: 1, 1: 99} and table.free() == [2, 3]

    table.fill(Share(Label(next_one, 1), 2, 0.0))
    table.promote()
    assert table.stable == origin and table.free() == [0, 3]
