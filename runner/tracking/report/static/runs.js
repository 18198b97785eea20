// The table of runs, and under it those that are ticked, overlaid.

const MOST_SETTINGS = 12;

function stateColumn(detailOf = () => null) {
  const detail = (row) => (row.stuck ? "no progress" : detailOf(row));
  return {
    key: "state",
    value: (row) => row.state,
    facts: (row) => [row.state, detail(row)],
    show: (row) => {
      const shown = badge(row.state, detail(row));
      shown.classList.toggle("stuck", Boolean(row.stuck));
      return shown;
    },
  };
}

// The settings that best tell these runs apart. One that some lack counts only among the others.
function differingSettings(rows) {
  const found = new Map();
  rows.forEach((row, at) => {
    for (const [key, value] of Object.entries(row.settings)) {
      if (!found.has(key)) found.set(key, []);
      found.get(key).push([at, JSON.stringify(value)]);
    }
  });
  const differing = [...found].filter(([, pairs]) => pairs.some(([, value]) => value !== pairs[0][1]));
  // A value that ${...} copies to other keys is shown once, under the shortest.
  const originals = new Map();
  for (const [key, pairs] of differing.toSorted(([a], [b]) => b.length - a.length))
    originals.set(`${key.split(".").at(-1)} ${pairs}`, key);
  const isOwn = (key) => key.startsWith("params.");
  const keys = [...originals.values()].sort(
    (a, b) => isOwn(b) - isOwn(a) || found.get(b).length - found.get(a).length || a.localeCompare(b),
  );
  return keys.slice(0, MOST_SETTINGS);
}

class RunsView {
  constructor() {
    this.colours = new Colours();
    this.filter = new Filter("Search, or lr<0.01 best>0.9");
    this.table = new Table({ label: "Runs", sortKey: "sort", empty: "There are no runs to show." });
    this.hint = h("p", { className: "faint" }, "Tick runs to overlay their curves and compare their configs.");
    this.panel = new Panel();
    this.element = h(
      "div",
      { className: "runs" },
      h("h1", {}, app.source.title),
      this.filter.element,
      this.table.element,
      this.hint,
      this.panel.element,
    );
    this.title = app.source.title;
  }

  async load() {
    await app.source.learnRuns();
    const ticked = this.ticked();
    if (!ticked.length) return;
    if (ticked.length <= MOST_IN_A_TIP) await app.source.learn(ticked); // for their restarts
    await this.panel.load(ticked);
  }

  rows() {
    const rows = [...(app.source.runs()?.values() ?? [])].map((row) => ({ ...row, id: row.name }));
    return app.source.isLive ? rows.sort((a, b) => (Date.parse(b.created) || 0) - (Date.parse(a.created) || 0)) : rows;
  }

  // Among all runs, so that a run has one label whatever is searched for or ticked.
  labels() {
    const titles = [...(app.source.runs()?.values() ?? [])].map((row) => row.title);
    const signature = JSON.stringify([innerWidth, titles]);
    if (signature !== this.labelled?.signature) this.labelled = { signature, labels: shortNames(titles) };
    return this.labelled.labels;
  }

  ticked() {
    const all = app.source.runs();
    const rows = address
      .all("run")
      .map((name) => all?.get(name))
      .filter((row) => row?.kind === "run");
    const labels = this.labels();
    this.colours.keepFor(rows.map((row) => row.name));
    return rows.map((row) => ({
      path: row.name,
      title: row.title,
      label: labels.get(row.title),
      colour: this.colours.of(row.name),
      metric: row.best?.metric,
      restarts: app.source.facts(row.name)?.restarts,
    }));
  }

  show() {
    this.element.hidden = !app.source.runs();
    const ticked = this.ticked();
    const all = this.rows();
    const textOf = (row) =>
      [
        row.title,
        row.name,
        row.owner,
        row.state,
        row.kind,
        ...Object.values(row.settings).filter((each) => typeof each === "string"),
      ].join(" ");
    const rows = this.filter.apply(all, "run", textOf, (row, key) => this.valueOf(row, key));
    this.table.show(this.columns(rows), rows);
    this.element.classList.toggle("comparing", ticked.length > 0);
    this.hint.hidden = ticked.length > 0 || all.length < 2;
    this.panel.element.hidden = !ticked.length;
    if (ticked.length) this.panel.show(ticked);
  }

  valueOf(row, key) {
    if (key === "best" || key === row.best?.metric) return row.best?.value;
    const column = ["name", "state", "step", "owner", "kind"].includes(key) ? row[key] : undefined;
    return column ?? own(row.settings, `params.${key}`) ?? own(row.settings, key);
  }

  columns(rows) {
    const metrics = [...new Set(rows.map((row) => row.best?.metric).filter(Boolean))];
    const percent = (row) =>
      row.state === "finished" || ["job", "unreadable"].includes(row.kind)
        ? null
        : `${Math.floor(100 * row.progress)}%`;
    const extent = (row) => (row.kind === "sweep" ? plural(row.trials, "trial") : text(row.step));
    return present([
      tickColumn(this.colours, (row) => row.kind === "run"),
      linkColumn("name", this.labels(), (row) => row.name),
      stateColumn(percent),
      { key: "best", title: metrics.length === 1 ? `best ${metrics[0]}` : "best", value: (row) => row.best?.value },
      metrics.length > 1 && { key: "metric", value: (row) => row.best?.metric },
      { key: "steps", value: (row) => row.step, facts: extent, show: extent },
      app.source.isLive && { key: "owner", value: (row) => row.owner },
      {
        key: "age",
        title: "created",
        isText: true,
        value: (row) => -Date.parse(row.created),
        facts: (row) => app.source.when(row.created),
        show: (row) => h("span", { title: new Date(row.created).toLocaleString() }, app.source.when(row.created)),
      },
      differingSettings(rows).map((key) => settingColumn(key, (row) => row.settings)),
    ]);
  }

  close() {
    this.panel.close();
  }
}
