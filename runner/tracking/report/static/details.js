// The tabs Config, Checkpoints and System.

const USAGE = [
  ["gpu_percent", "GPU use", "%", 1],
  ["gpu_memory_bytes", "GPU memory", " GiB", 2 ** 30],
  ["cpu_cores", "CPU use, in cores", "", 1],
  ["memory_bytes", "Memory", " GiB", 2 ** 30],
];

function factsOf(run) {
  return app.source.facts(run.path) ?? {};
}

function downloadButton(label, path, what) {
  return (
    app.source.download &&
    h("button", { className: "small", onclick: () => app.attempt(() => app.source.download(path, what)) }, label)
  );
}

// A row for each key, and a column for each run.
function showSideBySide(table, runs, part, keys) {
  const columns = runs.map((run) => ({
    key: run.path,
    title: runs.length > 1 ? run.label : "value",
    className: "whole",
    isText: true,
    value: (row) => own(factsOf(run)[part], row.id),
    show: (row) => exact(own(factsOf(run)[part], row.id)),
  }));
  table.show(
    [{ key: "/key", title: "key", className: "key", value: (row) => row.id }, ...columns],
    keys.map((id) => ({ id })),
  );
}

class ConfigTab {
  constructor() {
    const search = h("input", { type: "search", placeholder: "Find a key", ariaLabel: "Find a key" });
    this.showSearch = bind(search, "key");
    this.download = h("span");
    this.differences = new Table({ label: "Config differences", empty: "None." });
    this.differing = section("Config differences", this.differences.element);
    this.whole = new Table({ label: "Config", empty: "No key matches." });
    this.provenance = new Table({ label: "Provenance" });
    this.diffs = new Map();
    this.changes = h("div");
    this.element = h(
      "div",
      {},
      h("div", { className: "toolbar" }, search, this.download),
      this.differing,
      section("Config", this.whole.element),
      section("Provenance", this.provenance.element, this.changes),
    );
  }

  async load(runs) {
    await app.source.learn(runs);
    for (const run of runs.slice(0, MOST_IN_A_TIP)) {
      const id = `${run.path} ${factsOf(run).attempts}`;
      if (factsOf(run).attempts && !this.diffs.has(id)) this.diffs.set(id, await app.source.diff(run.path));
    }
  }

  show(all) {
    this.showSearch();
    const runs = all.filter((run) => factsOf(run).config);
    const configs = runs.map((run) => factsOf(run).config);
    const isOwn = (key) => key.startsWith("params.");
    const keys = keysOf(configs).filter((key) => key.toLowerCase().includes(address.get("key").toLowerCase()));
    keys.sort((a, b) => isOwn(b) - isOwn(a));
    const differs = (key) => new Set(configs.map((config) => JSON.stringify(own(config, key)))).size > 1;
    this.differing.hidden = runs.length < 2;
    showSideBySide(this.differences, runs, "config", keys.filter(differs));
    showSideBySide(this.whole, runs, "config", keys);
    showSideBySide(this.provenance, runs, "provenance", keysOf(runs.map((run) => factsOf(run).provenance)));
    const only = runs.length === 1 ? runs[0].path : null;
    fill(this.download, only, () => only && downloadButton("Download config.yaml", only, "config"));
    const diffs = runs
      .map((run) => [run.label, this.diffs.get(`${run.path} ${factsOf(run).attempts}`)])
      .filter(([, diff]) => diff);
    fill(this.changes, diffs, () =>
      diffs.map(([label, diff]) =>
        h("details", {}, h("summary", {}, `Uncommitted changes of ${label}`), h("pre", { className: "card" }, diff)),
      ),
    );
  }
}

class CheckpointsTab {
  constructor() {
    this.table = new Table({ label: "Checkpoints", empty: "There are no checkpoints." });
    this.element = h("div", {}, this.table.element);
  }

  async load(runs) {
    await app.source.learn(runs);
    await app.source.learnCheckpoints(runs);
  }

  show(runs) {
    const rows = runs.flatMap((run) =>
      app.source
        .checkpoints(run.path)
        .toSorted((a, b) => b.step - a.step)
        .map((each) => ({
          ...each,
          run,
          id: `${run.path} ${each.name}`,
          isBest: each.step === factsOf(run).best?.step,
        })),
    );
    const scores = keysOf(rows.map((row) => row.scores)).map((key) => ({
      key: `score ${key}`,
      title: key,
      value: (row) => own(row.scores, key),
    }));
    const columns = [
      runs.length > 1 && { key: "run", value: (row) => row.run.label },
      { key: "step", value: (row) => row.step },
      { key: "best", title: "", value: (row) => (row.isBest ? "best" : "") },
      { key: "size", value: (row) => row.bytes, show: (row) => size(row.bytes) },
      {
        key: "download",
        title: "",
        value: () => null,
        show: (row) => downloadButton("Download", row.run.path, `checkpoint/${row.name}`),
      },
      ...scores,
    ];
    this.table.show(present(columns), rows);
  }
}

function timeCard(label, time) {
  const parts = Object.entries(time.shares)
    .map(([name, share], at) => ({ name, share, colour: PALETTE[at] }))
    .filter((each) => each.share >= 0.005);
  const { samples_per_second: rate, peak_memory: memory, peak_gpu_memory: gpu } = time;
  const facts = [
    duration(time.seconds),
    rate && `${text(rate)} samples/s`,
    memory && `at most ${size(memory)}`,
    gpu && `${size(gpu)} of the GPU`,
  ];
  return h(
    "div",
    { className: "card" },
    h("h3", {}, label),
    h("div", { className: "faint" }, facts.filter(Boolean).join(" · ")),
    h(
      "div",
      { className: "bar" },
      parts.map((each) => h("div", { style: `flex: ${each.share}; background: ${each.colour}` })),
    ),
    h(
      "div",
      { className: "parts" },
      parts.map((each) => h("span", {}, swatch(each.colour), `${each.name} ${Math.round(100 * each.share)}%`)),
    ),
    time.advice.map((line) => h("p", {}, line)),
  );
}

class SystemTab {
  constructor() {
    this.charts = new Parts((key) => new LineChart(USAGE.find((each) => each[0] === key)[1], () => app.changed()));
    this.grid = h("div", { className: "grid" });
    this.empty = h("p", { className: "faint" }, "There are no samples yet. A worker takes one every 10 seconds.");
    this.times = h("div", { className: "grid" });
    this.timeSection = section("Where the time went", this.times);
    this.element = h("div", {}, this.empty, this.grid, this.timeSection);
  }

  async load(runs) {
    await app.source.learn(runs);
    await app.source.learnUsage(runs);
  }

  show(runs) {
    const series = runs.flatMap((run) =>
      Object.values(app.source.usage(run.path) ?? {}).map((each) => ({ ...each, run })),
    );
    const kinds = USAGE.filter(([key]) => series.some((each) => each.values[key]));
    const charts = this.charts.of(kinds.map(([key]) => key));
    arrange(
      this.grid,
      charts.map((chart) => chart.element),
    );
    kinds.forEach(([key, , unit, scale], at) => {
      const having = series.filter((each) => each.values[key]);
      const facts = having.map((each) => [each.run.label, each.run.colour, each.values[key].at(-1)]);
      charts[at].show(facts, () => this.linesOf(having, key, scale, runs.length), {
        xType: "date",
        unit,
        fromZero: true,
      });
    });
    this.empty.hidden = kinds.length > 0;
    const times = runs.map((run) => [run.label, factsOf(run).time]).filter(([, time]) => time);
    this.timeSection.hidden = !times.length;
    fill(this.times, times, () => times.map((each) => timeCard(...each)));
  }

  // A line for each rank, through all its attempts.
  linesOf(series, key, scale, runCount) {
    // Plotly draws a date as UTC, so the times are shifted to read as the viewer's own.
    const local = (seconds) => seconds * 1000 - new Date(seconds * 1000).getTimezoneOffset() * 60000;
    const lines = new Map();
    for (const { run, rank, values } of series) {
      const label = runCount > 1 ? `${run.label}, rank ${rank}` : `rank ${rank}`;
      if (!lines.has(label))
        lines.set(label, { label, colour: runCount > 1 ? run.colour : colourAt(rank), points: [] });
      lines.get(label).points.push(...values[key]);
    }
    return [...lines.values()].map(({ points, ...line }) => {
      points.sort((a, b) => a[0] - b[0]);
      return { ...line, x: points.map(([time]) => local(time)), y: points.map(([, value]) => value / scale) };
    });
  }

  close() {
    this.charts.close();
  }
}
