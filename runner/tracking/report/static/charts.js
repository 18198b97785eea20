// The Charts tab: a chart for each logged number, with the runs overlaid. Only those in view are fetched and drawn.

const PAGE_CHARTS = 48;

function timeUnit(seconds) {
  if (seconds > 7200) return ["hours", 3600];
  return seconds > 300 ? ["minutes", 60] : ["seconds", 1];
}

// A curve in which the finer `detail` takes the place of the points that it covers.
function withDetail(curve, detail) {
  if (!detail?.step.length) return curve;
  const before = curve.step.filter((step) => step < detail.step[0]).length;
  const upTo = curve.step.filter((step) => step <= detail.step.at(-1)).length;
  const joined = (name) =>
    curve[name] && detail[name] && [...curve[name].slice(0, before), ...detail[name], ...curve[name].slice(upTo)];
  return {
    step: joined("step"),
    value: joined("value"),
    mean: joined("mean"),
    time: joined("time"),
    epoch: joined("epoch"),
  };
}

class MetricChart extends LineChart {
  constructor(key, board) {
    const toggle = logToggle(key);
    super(key, () => app.changed(), h("label", {}, toggle, " log"));
    Object.assign(this, { key, board, toggle, range: null });
  }

  onZoom(range) {
    this.range = range;
    app.changed();
  }

  // The steps of this run that are in view, if it is zoomed in on.
  spanOf(run) {
    const curve = app.source.history(run.path).curves.get(this.key);
    const x = this.range && !this.reset.hidden && curve?.isThinned && this.xOf(curve);
    if (!x) return null;
    const [first, last] = this.range.map((edge) => nearest(x, edge));
    return [curve.step[Math.max(0, first - 1)], curve.step[Math.min(x.length - 1, last + 1)]];
  }

  xOf(curve) {
    const { axis: name, unit } = this.board;
    return name === "time" ? curve.time?.map((seconds) => seconds / unit[1]) : curve[name];
  }

  update(runs) {
    const isLog = address.all("log").includes(this.key);
    this.toggle.checked = isLog;
    const found = runs
      .map((run) => {
        const history = app.source.history(run.path);
        return { run, curve: history.curves.get(this.key), detail: this.spanOf(run) && history.details.get(this.key) };
      })
      .filter((each) => each.curve?.step.length);
    const { axis: name, unit } = this.board;
    const lacking = found.filter(({ curve }) => !Number.isFinite(curve[name]?.[0])).length;
    const note = lacking ? `Some rows of ${plural(lacking, "run")} have no ${name}, and are left out.` : "";
    const facts = found.map(({ run, curve, detail }) => [
      run.label,
      run.colour,
      run.restarts,
      curve.cursor,
      detail?.cursor,
    ]);
    const range = this.reset.hidden ? null : this.range;
    const options = {
      isLog,
      note,
      range,
      xTitle: name === "time" ? unit[0] : name,
      smoothing: Number(address.get("smooth")) || 0,
    };
    this.show(facts, () => found.map((each) => this.lineOf(each)), options);
  }

  lineOf({ run, curve, detail }) {
    const points = withDetail(curve, detail);
    const all = this.xOf(points) ?? [];
    const unknown = all.lastIndexOf(-Infinity) + 1;
    const [x, y, step, mean] = [all, points.value, points.step, points.mean].map((each) => each.slice(unknown));
    const xAt = (wanted) => (this.board.axis === "step" ? wanted : x[nearest(step, wanted)]);
    const restarts = (run.restarts ?? []).map((each) => ({ ...each, x: xAt(each.step) }));
    return { label: run.label, colour: run.colour, x, y, step, mean, restarts };
  }
}

class ChartsTab {
  constructor() {
    const search = h("input", { type: "search", placeholder: "Find a metric", ariaLabel: "Find a metric" });
    const axes = h(
      "select",
      { ariaLabel: "Axis" },
      ["step", "epoch", "time"].map((name) => h("option", {}, name)),
    );
    const smoothing = h("input", { type: "range", min: 0, max: 0.99, step: 0.01 });
    this.weight = h("output", { className: "faint" });
    this.inputs = [bind(search, "metric"), bind(axes, "x", "step"), bind(smoothing, "smooth", "0")];
    this.charts = new Parts((key) => new MetricChart(key, this));
    this.limit = PAGE_CHARTS;
    this.grid = h("div", { className: "grid" });
    this.more = h("button", { className: "more", onclick: () => this.showMore() });
    this.empty = h("p", { className: "faint" });
    this.once = new Table({ label: "Logged once" });
    this.onceSection = section("Logged once", this.once.element);
    const controls = [search, h("label", {}, "Axis ", axes), h("label", {}, "Smoothing ", smoothing, " ", this.weight)];
    this.element = h(
      "div",
      {},
      h("div", { className: "toolbar" }, controls),
      this.empty,
      this.grid,
      this.more,
      this.onceSection,
    );
  }

  async load(runs) {
    const shown = [...this.charts.known.values()].filter((chart) => chart.element.isShown);
    await app.source.follow(
      runs,
      shown.map((chart) => chart.key),
      (run, key) => this.charts.known.get(key)?.spanOf(run),
    );
  }

  show(runs) {
    this.inputs.forEach((show) => show());
    setText(this.weight, Number(address.get("smooth")).toFixed(2));
    this.axis = ["epoch", "time"].includes(address.get("x")) ? address.get("x") : "step";
    const indexes = runs.map((run) => app.source.history(run.path).index);
    const { drawn, once, all } = this.keysIn(indexes, runs[0]?.metric);
    const charts = this.charts.of(drawn.slice(0, this.limit));
    const curves = runs.flatMap((run) => [...app.source.history(run.path).curves.values()]);
    this.unit = timeUnit(curves.reduce((most, curve) => Math.max(most, curve.time?.at(-1) ?? 0), 0));
    arrange(
      this.grid,
      charts.map((chart) => chart.element),
    );
    this.grid.classList.toggle("few", charts.length < 3);
    charts.forEach((chart) => chart.update(runs));
    this.more.hidden = drawn.length <= this.limit;
    setText(this.more, `Show more (${charts.length} of ${drawn.length})`);
    const isKnown = indexes.every(Boolean) && runs.length > 0;
    setText(
      this.empty,
      drawn.length + once.length || !isKnown ? "" : all ? "No metric matches." : "Nothing has been logged yet.",
    );
    this.showOnce(runs, indexes, once);
  }

  // What has one value in every run, such as a test score, reads better in a table than as a curve.
  keysIn(indexes, metric) {
    const curves = new Set(indexes.flatMap((index) => index?.curves ?? []));
    const singles = keysOf(indexes.map((index) => index?.once));
    if (singles.includes(metric)) curves.add(metric);
    const words = address.get("metric").toLowerCase().split(/\s+/);
    const matching = (keys) => keys.filter((key) => words.every((word) => key.toLowerCase().includes(word)));
    const rank = (key) => (key === metric ? 0 : key.includes("loss") ? 1 : 2);
    return {
      drawn: matching([...curves]).sort((a, b) => rank(a) - rank(b) || NATURALLY.compare(a, b)),
      once: matching(singles.filter((key) => !curves.has(key))),
      all: curves.size + singles.length,
    };
  }

  showOnce(runs, indexes, keys) {
    this.onceSection.hidden = !keys.length;
    const columns = runs.map((run, at) => ({
      key: run.path,
      title: run.label,
      value: (row) => own(indexes[at]?.once, row.id),
    }));
    // Runs are compared along a row, so that is where the digits must tell them apart.
    const digits = (row) => Math.max(5, digitsFor(columns.map((column) => column.value(row))));
    const shown = columns.map((column) => ({
      ...column,
      facts: (row) => [column.value(row), digits(row)],
      show: (row) => h("span", { title: exact(column.value(row)) }, text(column.value(row), digits(row))),
    }));
    this.once.show(
      [{ key: "/metric", title: "metric", value: (row) => row.id }, ...shown],
      keys.map((id) => ({ id })),
    );
  }

  showMore() {
    this.limit += PAGE_CHARTS;
    app.changed();
  }

  close() {
    this.charts.close();
  }
}
