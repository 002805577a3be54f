"""Every rank's output is kept, in bounded room, and reaches the terminal as it would without that."""

import fcntl
import os
import select
import struct
import termios

from perdure.daemon.workers.kept_output import KeptOutput
from perdure.run import output_files
from tests.support.launch import wait_for

INTERACTIVE = """
    import os, sys, tqdm, perdure
    job = perdure.init()
    print("terminal:", sys.stdout.isatty(), sys.stderr.isatty(), *os.get_terminal_size())
    for step in tqdm.tqdm(job.steps(total=3), total=3):
        if step == 1:
            breakpoint()
"""


def test_a_progress_bar_and_a_debugger_work_on_a_terminal_and_are_kept(host):
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 30, 91, 0, 0))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    run, shown = host.start(host.write("train.py", INTERACTIVE), ranks=1, **streams), bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            shown.extend(os.read(ours, 1 << 16))
        return text in shown

    wait_for(lambda: shows(b"(Pdb) "))
    assert wait_for(lambda: host.status()["state"] == "stalled")
    os.write(ours, b"p 6 * 7 + step\nc\n")
    wait_for(lambda: shows(b"3/3") and run.process.poll() is not None)
    run.finish()
    assert b"terminal: True True 91 30\r\n" in shown and b"43\r\n" in shown
    kept = host.command("logs", "run")
    assert "terminal: True True" in kept and "43\n" in kept and "3/3" in kept
    os.close(ours)
    os.close(theirs)


def test_output_that_is_redirected_or_filtered_out_is_kept_too(host):
    script = host.write("say.sh", 'echo "out $RANK"; echo "err $RANK" >&2')
    output = host.run("--tee=1", "--local-ranks-filter=0", "--no-python", "sh", script, ranks=2).output
    assert "[default0]:out 0" in output and "out 1" not in output
    assert sorted(host.command("logs", "run", "--rank=1").splitlines()) == [
        "==> rank 1, generation 0 <==",
        "err 1",
        "out 1",
    ]
    assert "those that have any are 0" in host.command("logs", "run", "--generation=5", code=2)


def test_room_is_bounded_and_a_chatty_generation_leaves_the_ends_of_earlier_ones(tmp_path):
    kept = KeptOutput(tmp_path)
    for kept.generation in range(150):
        for _ in range(20 if kept.generation in (140, 149) else 0):
            kept.add(3, bytes(1_000_000))
            kept.flush(60)
        kept.add(3, b"the end of %d" % kept.generation)
        kept.flush(60)
    segments = output_files.segments_of(tmp_path, 3)
    contents = {segment: segment.path(tmp_path).read_bytes() for segment in segments}
    assert sum(map(len, contents.values())) <= 8 << 20 and len(segments) <= 108
    ends = {segment.generation: text for segment, text in contents.items()}
    assert all(ends[generation].endswith(b"the end of %d" % generation) for generation in range(50, 150))
