"""The status page tells the truth, and can be read, in a real browser."""

import json
import re
import signal

import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from perdure.faults import Fault
from tests.support.cluster import Cluster
from tests.support.etcd import free_port
from tests.support.launch import PERDURE, SCRIPTS, Host

WATCHED = SCRIPTS / "watched.py"
# The lowest ratio of any visible text to the nearest background behind it, as WCAG defines it.
LOWEST_CONTRAST = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (value) => ((value /= 255) <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
  const weights = [0.2126, 0.7152, 0.0722];
  const luminance = (colour) => weights.reduce((sum, w, i) => sum + w * linear(channels(colour)[i]), 0);
  const behind = (element) => {
    const colour = getComputedStyle(element).backgroundColor;
    return channels(colour)[3] === 0 ? behind(element.parentElement) : colour;
  };
  const hasText = (element) => [...element.childNodes].some((child) => child.data?.trim());
  const shown = [...document.querySelectorAll("header *, main *")].filter((it) => hasText(it) && it.checkVisibility());
  return Math.min(...shown.map((element) => {
    const pair = [luminance(getComputedStyle(element).color), luminance(behind(element))];
    return (Math.max(...pair) + 0.05) / (Math.min(...pair) + 0.05);
  }));
}"""
NUMBERS_THAT_WRAP = """() => {
  const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT), wrapped = [];
  while (walker.nextNode()) {
    if (walker.currentNode.parentElement.closest("code, pre")) continue;
    for (const number of walker.currentNode.data.matchAll(/\\d[\\d,.]*(\\u00a0\\w+)?/g)) {
      const range = new Range();
      range.setStart(walker.currentNode, number.index);
      range.setEnd(walker.currentNode, number.index + number[0].length);
      if (range.getClientRects().length > 1) wrapped.push(number[0]);
    }
  }
  return wrapped;
}"""


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run of 60 steps that has failed twice, whose best score is at step 30, under `perdure status --web`."""
    host = Host(tmp_path_factory.mktemp("finished"))
    try:
        host.write("fail", "")
        faults = [Fault("before step", 42)]
        host.run("--checkpoint-every=5", WATCHED, ranks=1, env={"STEPS": "60", "PAUSE": "0.01"}, faults=faults)
        host.url = host.launch(*PERDURE, "status", "run", "--web").url
        yield host
    finally:
        host.close()


def watch(page, run):
    page.goto(run.url)
    expect(page.locator("#state")).to_have_text("training")


def figure(page, name):
    return page.locator("#figures div", has=page.get_by_text(name, exact=True)).locator("dd")


def chart(page, name):
    return page.locator("#curves section", has=page.get_by_role("heading", name=name))


def assert_all_say(state, host, run, page):
    expect(page.locator("#state")).to_have_text(state)
    families = text_string_to_metric_families(run.get("/metrics")[1])
    (states,) = (family.samples for family in families if family.name == "perdure_state")
    assert [sample.labels["state"] for sample in states if sample.value] == [state]
    assert run.progress()["state"] == host.status()["state"] == state
    assert run.get("/readyz") == (503, f"{state}\n")
    expect(figure(page, "Time left")).to_have_text("–")  # noqa: RUF001
    expect(figure(page, "Pace")).to_have_text("–")  # noqa: RUF001


def test_a_survivor_without_its_rendezvous_says_that_it_waits_and_why(host, page):
    cluster = Cluster(host)
    cluster.rendezvous = ["--master-addr=localhost", f"--master-port={free_port()}"]
    keeper, survivor = (cluster.start("2", f"--node-rank={rank}", script=WATCHED) for rank in (0, 1))
    watch(page, survivor)
    survivor.wait_until(lambda: survivor.progress()["step"] > 20)
    keeper.kill()
    assert_all_say("waiting", host, survivor, page)
    expect(page.locator("#summary")).to_contain_text("waiting for the rendezvous")
    earlier = host.status()
    survivor.wait_until(lambda: host.status()["seconds"]["waiting"] > earlier["seconds"]["waiting"] + 2)
    assert host.status()["goodput"] < earlier["goodput"]

    cluster.start("2", "--node-rank=0", script=WATCHED)
    expect(page.locator("#state")).to_have_text("training")
    status = json.loads(survivor.get("/status")[1])
    assert status["wasted_seconds"]["redone"] < status["seconds"]["waiting"] > 2


def test_a_rank_that_sleeps_in_a_step_shows_long_before_the_hang_timeout(host, page):
    run = host.start(WATCHED, ranks=2)
    watch(page, run)
    run.wait_until(lambda: run.progress()["step"] > 5)
    hold = host.write("hold", "")
    assert_all_say("stalled", host, run, page)
    expect(page.locator("#summary")).to_have_text(re.compile(r"No step for \d\d+ s"))
    assert "perdure stacks" in run.output
    *_, waiting, sleeping, _ = host.command("stacks", "run").split("\n\n")
    assert "vote" in waiting + sleeping and re.search(r'rank 1 on .*\n  File ".*watched.py"', waiting + sleeping)

    hold.unlink()
    expect(page.locator("#state")).to_have_text("training")
    expect(page.locator("#timeline [data-kind=stalled]")).to_have_count(1)
    status = host.status()
    assert status["wasted_seconds"]["stalled"] >= 10 and status["failures"] == []


def test_one_checkpoint_is_the_best_and_all_that_are_listed_exist(finished, page):
    page.goto(finished.url)
    cards = page.locator("#checkpoints article")
    expect(cards.filter(has_text="best")).to_have_text([re.compile("step 30")])
    on_disk = {str(path) for path in finished.run_dir.glob("checkpoints/step-*")}
    assert set(cards.locator("code").all_inner_texts()) == on_disk and len(on_disk) == 4
    text = finished.command("status", "run")
    assert text.count("(best)") == 1 and {*re.findall(r"MB, (\S+)", text)} == on_disk


def test_a_page_for_an_ended_run_says_how_it_ended(finished, page):
    page.goto(finished.url)
    expect(page.locator("#state")).to_have_text("finished")
    expect(page.locator("#steps")).to_contain_text("Step 60 of 60")


@pytest.mark.parametrize(
    ("ending", "code", "state"),
    [
        ("stop", 3, "stopped"),
        pytest.param("enough", 0, "finished", marks=pytest.mark.soak),
        pytest.param("broken", 1, "gave up", marks=pytest.mark.soak),
        pytest.param("kill", -signal.SIGKILL, "no answer", marks=pytest.mark.soak),
    ],
)
def test_an_open_page_learns_how_the_run_ends_and_a_relaunch_keeps_its_history(host, page, ending, code, state):
    host.write("fail", "")
    run = host.start("--checkpoint-every=5", WATCHED, ranks=1)
    watch(page, run)
    run.wait_until(lambda: run.progress()["step"] > 35)
    {"stop": lambda: host.command("stop", "run"), "kill": run.kill}.get(ending, lambda: host.write(ending, ""))()
    run.finish(code)
    with page.expect_event("requestfailed"):
        pass
    expect(page.locator("#state")).to_have_text(state)
    ended = host.status()
    assert ended["state"] == state.replace("no answer", "killed")
    if ending in ("enough", "kill"):
        return
    expect(page.locator("#steps")).to_contain_text(f"Step {ended['step']} ")

    (host.folder / ending).unlink(missing_ok=True)
    watch(page, run := host.start(WATCHED, ranks=1))
    expect(figure(page, "Restarts")).to_have_text(str(ended["restarts"]))
    run.wait_until(lambda: run.progress()["step"] > ended["step"] + 60)
    curve = json.loads(run.get("/curves")[1])["tokens"]
    assert ended["restarts"] and len(curve) > ended["step"]
    assert curve == [[step, step * 1_234_567] for step in range(1, len(curve) + 1)]
    chart(page, "loss").locator(".plot").press("Home")
    expect(chart(page, "loss").locator("output")).to_have_text("1 at step 1")


def test_a_value_can_be_looked_up_zoomed_into_and_put_on_a_log_scale(finished, page):
    page.add_init_script("""
        const { fillText } = CanvasRenderingContext2D.prototype;
        window.labels = [];
        CanvasRenderingContext2D.prototype.fillText = function (text, ...place) {
          labels.push(text);
          fillText.call(this, text, ...place);
        };
    """)
    page.goto(finished.url)
    loss = chart(page, "loss")
    readout, area = loss.locator("output"), loss.locator(".u-over")
    expect(readout).to_have_text("0.0166667 at step 60")
    assert {"20", "40", "0.5"} <= set(page.evaluate("labels"))
    box = area.bounding_box()

    def point_at(step):
        page.mouse.move(box["x"] + box["width"] * (step - 1) / 59, box["y"] + 20, steps=3)

    def line_is_drawn_at(step):
        blue = """(canvas, x) => {
          const left = x - canvas.getBoundingClientRect().x;
          const { data } = canvas.getContext("2d").getImageData(left, 0, 1, canvas.height);
          return data.some((red, at) => at % 4 === 0 && data[at + 3] > 150 && data[at + 2] > red + 100);
        }"""
        return loss.locator("canvas").evaluate(blue, box["x"] + box["width"] * (step - 1) / 59)

    point_at(40)
    expect(readout).to_have_text("0.025 at step 40")
    point_at(25)
    expect(readout).to_have_text("not finite at step 25")
    assert [line_is_drawn_at(step) for step in (15, 25, 35)] == [True, False, True]

    point_at(10)
    page.mouse.down()
    point_at(16)
    page.mouse.up()
    expect(chart(page, "tokens").locator("output")).to_have_text(re.compile(r"at step 1[67]$"))
    loss.get_by_label("Show all steps").click()
    expect(chart(page, "tokens").locator("output")).to_have_text("74,074,020 at step 60")
    assert "0.01" not in page.evaluate("labels.splice(0)")
    loss.get_by_label("Log scale").click()
    page.wait_for_function("() => ['0.01', '0.1', '1'].every((label) => labels.includes(label))")


def test_an_open_stack_the_focus_and_the_selection_outlast_a_recovery(host, page):
    run = host.start(WATCHED, ranks=1)
    watch(page, run)
    run.wait_until(lambda: run.progress()["step"] > 5)
    held = host.write("hold-start", "")
    host.write("fail", "")
    run.wait_for_file("held")
    assert_all_say("recovering", host, run, page)
    page.locator("#failures summary").press("Enter")
    page.locator("#failures pre").select_text()
    before = page.evaluate("[getSelection().toString(), document.activeElement.tagName]")
    assert "it has failed once" in before[0] and before[1] != "BODY"

    held.unlink()
    expect(page.locator("#failures")).to_contain_text("Back from memory")
    host.write("fail", "")
    expect(page.locator("#failures article")).to_have_count(2)
    expect(page.locator("#failures pre").last).to_be_visible()
    assert page.evaluate("[getSelection().toString(), document.activeElement.tagName]") == before


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_everything_can_be_read_on_a_phone_and_with_a_keyboard(finished, page, scheme):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": 320, "height": 700})
    page.goto(finished.url)
    tokens = chart(page, "tokens")
    expect(tokens.locator("output")).to_have_text("74,074,020 at step 60")
    page.evaluate("""
        window.rewrites = 0;
        const everything = { childList: true, characterData: true, attributes: true, subtree: true };
        new MutationObserver(() => rewrites++).observe(document.querySelector("[role=status]"), everything);
    """)
    for summary in page.locator("summary").all():
        summary.press("Enter")
    expect(page.locator("#spans li").first).to_be_visible()
    expect(page.locator("#failures")).to_contain_text("regrouping")
    assert page.locator("[title]").count() == 0 and page.evaluate("document.documentElement.scrollWidth") == 320
    assert page.evaluate(LOWEST_CONTRAST) >= 4.5 and page.evaluate(NUMBERS_THAT_WRAP) == []

    tokens.locator(".plot").press("ArrowLeft")
    expect(tokens.locator("output")).to_have_text("72,839,453 at step 59")
    tokens.locator(".u-over").tap()
    expect(tokens.locator("output")).to_have_text(re.compile("at step 3[01]"))
    with page.expect_response("**/status?wait"):
        pass
    with page.expect_request("**/status?wait"):
        pass
    assert page.evaluate("rewrites") == 0


@pytest.mark.soak
def test_a_join_and_a_drain_are_not_painted_as_failures(cluster, page):
    first = cluster.start("1:2", script=WATCHED)
    watch(page, first)
    second = cluster.start("1:2", script=WATCHED)
    expect(figure(page, "Ranks")).to_have_text("2 on 2 hosts")
    second.wait_until(lambda: second.progress()["state"] == "training")
    second.process.terminate()
    expect(figure(page, "Ranks")).to_have_text("1 on 1 host")
    expect(page.locator("#timeline [data-kind=regrouping]")).to_have_count(2)
    expect(page.locator("[data-kind=recovering]")).to_have_count(0)
    expect(page.locator(".rank p")).to_contain_text("other")
