// The sections of the page, each made from the JSON of /status, and the loop that keeps them current.

const RETRY_PAUSE = 2000;
const OUTCOMES = ["finished", "stopped", "gave up", "refused", "killed"];
const STAGES = ["data", "forward", "backward", "optimizer", "waiting", "other"];
const CHECKPOINTS_SHOWN = 5; // besides those that have a name
const SPANS_LISTED = 100;
// What the run's time went into.
const USES = {
  training: "steps kept", starting: "starting", recovering: "recovering", redone: "work redone", stalled: "stalled",
  regrouping: "regrouping", snapshots: "snapshots", waiting: "waiting", other: "outside the loops", down: "not running",
};

const stageKind = (stage) => (stage === "waiting" ? "idle" : stage);
const timesOf = (seconds) => Object.entries(seconds).map(([name, each]) => `${name}\u00a0${duration(each)}`).join(", ");
const sentence = (text) => text.replace(/^no step/, "No step");

// The JSON of a route, or null if the daemon does not answer.
function fetchJson(route) {
  return fetch(route, { signal: AbortSignal.timeout(10000) }).then((answer) => answer.json()).catch(() => null);
}

function showState(state, summary) {
  update($("state"), state);
  if ($("state").dataset.kind !== state) $("state").dataset.kind = state;
  update($("summary"), summary && sentence(summary));
}

function showProgress(job) {
  const share = job.total_steps ? Math.min(1, job.step / job.total_steps) : 0;
  const rate = job.steps_per_second, checkpoint = job.checkpoints.find((each) => !each.set_aside);
  const inPlace = job.recoveries_in_place, absent = job.absent_ranks.length;
  document.title = `${job.total_steps ? `${Math.floor(100 * share)}%` : count(job.step)} ${job.state} · perdure`;
  update($("run"), job.run_id);
  showState(job.state, job.summary ?? job.phase);
  const total = job.total_steps ? `of\u00a0${count(job.total_steps)} · ` : "";
  update($("steps"), unbroken(`Step ${count(job.step)}`), faint(` ${total}epoch\u00a0${count(job.epoch)}`));
  $("bar").firstElementChild.style.width = percent(share);
  const ranks = `${absent ? `${count(job.world_size - absent)} of ` : ""}${count(job.world_size)}`;
  const restarts = count(job.restarts_in_all);
  const figures = {
    "Time left": job.eta_seconds !== null && duration(job.eta_seconds),
    Pace: rate > 0 && (rate >= 1 ? `${rate.toFixed(1)}\u00a0steps/s` : `${duration(1 / rate)} a\u00a0step`),
    Goodput: job.goodput !== null && `${(100 * job.goodput).toFixed(1)}%`,
    [inPlace ? "Recoveries" : "Restarts"]: restarts + (inPlace ? ` (${count(inPlace)} in place)` : ""),
    Ranks: `${ranks} on ${plural(job.hosts, "host")}`,
    "Last checkpoint": checkpoint && `step\u00a0${count(checkpoint.step)}`,
  };
  const entry = ([name, text]) => node("div", {}, node("dt", {}, name), node("dd", {}, text || "–"));
  update($("figures"), ...Object.entries(figures).map(entry));
}

function showTimeline(job) {
  const start = job.timeline[0]?.[0] ?? job.time, length = Math.max(job.time - start, 1e-3);
  const widthOf = (seconds) => percent(seconds / length), at = (time) => widthOf(time - start);
  const spans = job.timeline.map(([from, kind], index) => {
    return { from, kind, seconds: Math.max(0, (job.timeline[index + 1]?.[0] ?? job.time) - from) };
  });
  const bar = ({ from, kind, seconds }) => node("i", { kind, style: { left: at(from), width: widthOf(seconds) } });
  const mark = ({ time }) => time >= start && node("b", { kind: "recovering", style: { left: at(time) } });
  update($("timeline"), ...spans.map(bar), ...job.failures.map(mark));
  update($("period"), unbroken(moment(start)), unbroken(`${duration(length)} later`));

  const kept = Math.max(0, job.seconds.training - sum(job.wasted_seconds));
  const seconds = { ...job.seconds, ...job.wasted_seconds, training: kept };
  const used = Object.keys(USES).filter((kind) => seconds[kind] >= 0.001);
  const total = (kind) => node("li", { kind, key: kind }, `${USES[kind]} `, faint(duration(seconds[kind])));
  update($("budget"), ...used.map(total));

  const listed = ({ from, kind, seconds }) => {
    const what = `${kind === "training" ? kind : USES[kind]} for ${duration(seconds)} `;
    return node("li", { kind, key: `${from} ${kind}` }, what, faint(`from ${moment(from)}`));
  };
  update($("spans"), ...spans.filter((span) => span.seconds >= 0.001).slice(-SPANS_LISTED).reverse().map(listed));
}

function card(kind, title, { time, summary }, ...details) {
  const heading = row(tag(kind, title), faint(unbroken(moment(time))));
  return node("article", { key: `${time} ${title}` }, heading, node("p", {}, summary), ...details);
}

function failureCard(failure, run) {
  const note = (key, ...children) => node("p", { className: "faint", key }, ...children);
  const how = failure.in_place ? "in place" : `from ${failure.tier}`;
  const redone = `${plural(failure.steps_redone ?? 0, "step")} redone (${timesOf(failure.stages)})`;
  const which = `--rank=${failure.rank} --generation=${failure.generation}`;
  const stack = node("pre", { tabIndex: 0 }, failure.traceback);
  return card(
    "recovering", failure.cause, failure,
    failure.why_restart && note("why", `Every worker restarted, since ${failure.why_restart}`),
    failure.tier && note("outcome", `Back ${how} in ${duration(sum(failure.stages))}, ${redone}`),
    failure.generation !== null && note("logs", "Its output: ", node("code", {}, `perdure logs ${run} ${which}`)),
    failure.traceback && node("details", {}, node("summary", {}, "Stack"), stack),
  );
}

function showFailures(job) {
  const run = shellWord(job.run_dir || "RUN");
  const toCard = (entry) => (entry.differed ? card("redone", "resume diverged", entry) : failureCard(entry, run));
  const entries = [...job.failures, ...job.divergences].sort((one, other) => other.time - one.time);
  update($("failures"), ...(entries.length ? entries.map(toCard) : [faint("None so far.")]));
}

function showChanges(job) {
  const toCard = (change) => card("regrouping", change.event === "RolledBack" ? "roll-back" : "new settings", change);
  $("changes").parentElement.hidden = !job.changes.length;
  update($("changes"), ...job.changes.map(toCard));
}

function rankRow(rank, seat, absent) {
  const times = seat.step_seconds?.[rank], slow = seat.stragglers?.includes(rank);
  const stages = STAGES.filter((stage) => times?.[stage]);
  const part = (stage) => node("i", { kind: stageKind(stage), style: { width: percent(times[stage] / sum(times)) } });
  const pace = absent.includes(rank) ? tag("absent") : slow ? tag("slow") : faint(times ? duration(sum(times)) : "");
  const inWords = node("p", { className: "faint" }, timesOf(times ?? {}));
  const bar = node("div", { className: "stages" }, ...stages.map(part));
  return node("div", { className: "rank" }, faint(unbroken(`rank ${rank}`)), bar, pace, inWords);
}

function showHosts(job) {
  const hasEnded = OUTCOMES.includes(job.state);
  const hosts = job.seats.map((seat) => {
    const pid = job.daemons.find(({ id }) => id === seat.id)?.pid;
    const troubles = ["storage", "rendezvous"].filter((what) => seat[`${what}_up`] === false);
    const tags = [...troubles.map((what) => tag("slow", `no ${what}`)), !hasEnded && tag(seat.state ?? "no answer")];
    const name = node("span", {}, node("b", {}, seat.name), pid && faint(` pid\u00a0${pid}`));
    const ranks = Array.from({ length: seat.ranks }, (_, index) => seat.first_rank + index);
    const rows = ranks.map((rank) => rankRow(rank, seat, job.absent_ranks));
    return node("article", { key: seat.id }, row(name, node("span", {}, ...tags)), ...rows);
  });
  const hasHost = (rank) => job.seats.some(({ first_rank, ranks }) => rank >= first_rank && rank < first_rank + ranks);
  const hostless = job.absent_ranks.filter((rank) => !hasHost(rank)).map((rank) => rankRow(rank, {}, job.absent_ranks));
  const why = job.hosts_awaited ? ` for ${plural(job.hosts_awaited, "more host")} (--nnodes-multiple)` : "";
  update(
    $("hosts"), ...hosts,
    hostless.length && node("article", {}, row(node("b", {}, "Without a host")), ...hostless),
    job.spares && !hasEnded && node("article", {}, faint(`${plural(job.spares, "spare")} waiting${why}`)),
    job.excluded.length && node("article", {}, faint(`Excluded: ${job.excluded.join(", ")}`)),
  );
}

function checkpointCard({ step, names, size, time, path, set_aside }) {
  const tags = [...names.map((name) => tag("starting", name)), set_aside && tag("stopped", "rolled back")];
  const title = node("span", {}, node("b", { className: "unbroken" }, `step ${count(step)}`), ...tags);
  const facts = faint(`${bytes(size)} · `, unbroken(moment(time)));
  return node("article", { key: path }, row(title, facts), node("code", { className: "faint" }, path));
}

function showCheckpoints(job) {
  const shown = job.checkpoints.filter(({ names }, index) => index < CHECKPOINTS_SHOWN || names.length);
  const rest = job.checkpoints.filter((each) => !shown.includes(each));
  const none = faint(job.checkpoints_listed ? "None so far." : "Their folder cannot be read.");
  const more = node("details", {}, node("summary", {}, `${count(rest.length)} more`), ...rest.map(checkpointCard));
  update($("checkpoints"), ...(shown.length ? shown.map(checkpointCard) : [none]), rest.length && more);
}

// The daemon holds each request after the first for a second, and answers at once when the run ends.
async function follow() {
  const charts = new Charts($("curves"));
  const sections = [showProgress, showTimeline, showFailures, showChanges, showHosts, showCheckpoints];
  for (let last = null; ; ) {
    const job = await fetchJson(last ? "status?wait" : "status");
    const hasEnded = OUTCOMES.includes((last = job ?? last)?.state);
    document.body.classList.toggle("stale", !job && !hasEnded);
    if (job) {
      for (const show of sections) show(job);
      await charts.show(job);
    } else if (!hasEnded) {
      showState("no answer", "This daemon was killed, or cannot be reached. What follows is the last that it said.");
    }
    if (!job || hasEnded) await new Promise((resolve) => setTimeout(resolve, RETRY_PAUSE));
  }
}

$("stages").append(...STAGES.map((stage) => node("li", { kind: stageKind(stage) }, stage)));
follow();
