// A chart for each logged name, drawn by uPlot. All show the same range of steps.

const CHART_HEIGHT = 190;
const AXIS_FONT = "12px system-ui, sans-serif";
const WHOLE_STEPS = Array.from({ length: 15 }, (_, power) => [1, 2, 5].map((digit) => digit * 10 ** power)).flat();
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

class Chart {
  #charts;
  #plot = null;
  #points = []; // pairs of a step and a value, which is null if it is not finite
  #pointedAt = null; // a step
  #isLogarithmic = false;
  #readout = node("output", { className: "unbroken", ariaLive: "off" });
  #area;

  constructor(name, charts) {
    this.#charts = charts;
    const ariaLabel = `${name} by step. The arrow keys read the values.`;
    this.#area = node("div", { className: "plot", tabIndex: 0, role: "group", ariaLabel });
    this.#area.onkeydown = (event) => this.#onKey(event);
    this.#area.onblur = () => this.#pointAt(null);
    const button = (text, ariaLabel, onclick) => node("button", { type: "button", ariaLabel, onclick }, text);
    const scale = button("log", `Log scale for ${name}`, () => {
      scale.ariaPressed = this.#isLogarithmic = !this.#isLogarithmic;
      this.#rebuild();
    });
    scale.ariaPressed = false;
    const buttons = node(
      "span", { className: "unbroken" },
      button("+", "Zoom in", () => this.#zoomBy(1 / 4)),
      button("−", "Zoom out", () => this.#zoomBy(4)),
      button("all", "Show all steps", () => charts.zoomTo(null)),
      scale,
    );
    this.element = node("section", {}, row(node("h2", {}, name), buttons), this.#readout, this.#area);
    new ResizeObserver(() => this.#plot?.setSize(this.#size())).observe(this.#area);
  }

  show(points) {
    this.#points = points;
    if (!this.#plot) return this.#rebuild();
    this.#plot.setData(this.#data());
    this.#showReadout();
  }

  #size() {
    return { width: this.#area.clientWidth, height: CHART_HEIGHT };
  }

  #data() {
    const drawable = (value) => (this.#isLogarithmic && !(value > 0) ? null : value);
    return [this.#points.map(([step]) => step), this.#points.map(([, value]) => drawable(value))];
  }

  #rebuild() {
    const lines = { stroke: () => colour("line"), width: 1 };
    const axis = { font: AXIS_FONT, stroke: () => colour("faint"), grid: lines, ticks: { ...lines, size: 4 } };
    const labels = (format) => (_, values) => values.map((value) => (value === null ? "" : format(value)));
    const widest = (_, texts) => 14 + 7.5 * Math.max(3, ...(texts ?? []).map((text) => text.length));
    // A value between two gaps has no line, so it gets a dot.
    const alone = ({ data: [, all] }) => [...all.keys()].filter((at) => (all[at - 1] ?? all[at + 1]) == null);
    this.#plot?.destroy();
    const options = {
      ...this.#size(),
      legend: { show: false },
      scales: {
        x: { time: false, range: (_, first, last) => this.#charts.range ?? [first, Math.max(last, first + 1)] },
        y: this.#isLogarithmic ? { distr: 3 } : {},
      },
      axes: [
        { ...axis, size: 28, space: 64, incrs: WHOLE_STEPS, values: labels(count) },
        { ...axis, size: widest, values: labels(figure) },
      ],
      series: [{}, { stroke: () => colour("blue"), width: 1.5, points: { show: false, size: 4, filter: alone } }],
      cursor: { y: false, drag: { setScale: false }, bind: { dblclick: () => () => this.#charts.zoomTo(null) } },
      hooks: {
        drawAxes: [(plot) => this.#drawMarks(plot)],
        setSelect: [(plot) => this.#zoomToSelection(plot)],
        setCursor: [({ cursor }) => cursor.event && this.#pointAt(this.#points[cursor.idx]?.[0] ?? null)],
      },
    };
    this.#plot = new uPlot(options, this.#data(), this.#area);
    this.#plot.over.ontouchstart = this.#plot.over.ontouchmove = ({ touches: [{ clientX }] }) => {
      this.#moveCursorTo(this.#plot.posToIdx(clientX - this.#plot.over.getBoundingClientRect().left));
    };
    this.#showReadout();
  }

  // A band over each stretch that is not finite, and a line at each step that the job went back to or was changed at.
  #drawMarks(plot) {
    const { ctx, bbox } = plot, at = (step) => plot.valToPos(step, "x", true);
    ctx.save();
    ctx.beginPath();
    ctx.rect(bbox.left, bbox.top, bbox.width, bbox.height);
    ctx.clip();
    const fill = (name, stretches) => {
      ctx.fillStyle = colour(name);
      ctx.beginPath();
      for (const [from, to] of stretches) ctx.rect(at(from) - 1, bbox.top, at(to) - at(from) + 2, bbox.height);
      ctx.fill();
    };
    const stretchFrom = ([step, value], index) => {
      const next = this.#points[index + 1];
      return value === null && [step, next?.[1] === null ? next[0] : step];
    };
    ctx.globalAlpha = 0.3;
    fill("red", this.#points.map(stretchFrom).filter(Boolean));
    fill("violet", this.#charts.marks.map((step) => [step, step]));
    ctx.restore();
  }

  #pointAt(step) {
    this.#pointedAt = step;
    this.#showReadout();
  }

  #indexPointedAt() {
    const index = this.#pointedAt === null ? -1 : this.#points.findIndex(([step]) => step >= this.#pointedAt);
    return index < 0 ? this.#points.length - 1 : index;
  }

  #showReadout() {
    const point = this.#points[this.#indexPointedAt()];
    if (point) update(this.#readout, node("b", {}, figure(point[1])), faint(` at step ${count(point[0])}`));
    else update(this.#readout, "–");
  }

  #moveCursorTo(index) {
    const point = this.#points[Math.max(0, Math.min(index, this.#points.length - 1))];
    if (!point) return;
    this.#plot.cursor.event = null; // or the next redraw would point at where the mouse last was
    this.#plot.setCursor({ left: this.#plot.valToPos(point[0], "x"), top: 0 });
    this.#pointAt(point[0]);
  }

  #onKey(event) {
    const moves = { ArrowLeft: -1, ArrowRight: 1, PageUp: -25, PageDown: 25, Home: -Infinity, End: Infinity };
    if (!(event.key in moves)) return;
    event.preventDefault();
    this.#moveCursorTo(this.#indexPointedAt() + moves[event.key]);
  }

  #zoomToSelection(plot) {
    const { left, width } = plot.select;
    if (width < 4) return;
    plot.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
    this.#charts.zoomTo([plot.posToVal(left, "x"), plot.posToVal(left + width, "x")]);
  }

  #zoomBy(factor) {
    const { min, max } = this.#plot.scales.x, centre = this.#pointedAt ?? max;
    if (min !== null) this.#charts.zoomTo([centre - (centre - min) * factor, centre + (max - centre) * factor]);
  }
}

class Charts {
  range = null; // the first and the last step that are shown, or null for all
  marks = [];
  #parent;
  #byName = new Map();
  #job = null;
  #fetched = ""; // identifies the curves that are on show

  constructor(parent) {
    this.#parent = parent;
    matchMedia("(prefers-color-scheme: dark)").onchange = () => this.#load(true);
  }

  show(job) {
    this.#job = job;
    this.marks = [...job.failures.map((it) => it.resumed_step), ...job.changes.map((it) => it.step)].filter(Boolean);
    return this.#load(false);
  }

  zoomTo(range) {
    const [first, last] = range ? [Math.max(0, Math.floor(range[0])), Math.ceil(range[1])] : [];
    this.range = range && (first > 0 || last < this.#job.step) ? [first, Math.max(last, first + 1)] : null;
    return this.#load(true);
  }

  async #load(always) {
    const { range } = this, brief = this.#job.curves;
    const version = JSON.stringify([this.#job.step, this.marks, Object.values(brief).map((points) => points.at(-1))]);
    if (version === this.#fetched && !always) return;
    const fetched = await fetchJson(range ? `curves?from=${range[0]}&to=${range[1]}` : "curves");
    if (range !== this.range) return;
    this.#fetched = fetched ? version : "";
    // Once the daemon has gone, or on a host that lacks metrics.jsonl, the status still has an outline.
    const curves = new Map(Object.entries(fetched && Object.keys(fetched).length ? fetched : brief));
    for (const name of curves.keys()) {
      if (this.#byName.has(name)) continue;
      this.#byName.set(name, new Chart(name, this));
      this.#parent.append(this.#byName.get(name).element);
    }
    const isShown = ([step]) => !range || (step >= range[0] && step <= range[1]);
    for (const [name, chart] of this.#byName) chart.show((curves.get(name) ?? []).filter(isShown));
  }
}
