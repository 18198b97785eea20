// A sweep: its leaderboard, its failed trials, and tabs for its parameters and its trials' curves.

const OVERLAID = [10, 50, 500];
const MOST_FAILURES = 20;

function hasEnded(trial) {
  return ["finished", "pruned", "failed"].includes(trial.state);
}

class SweepBody {
  constructor(path) {
    Object.assign(this, { path, colours: new Colours() });
    this.best = h("p");
    this.filter = new Filter("Search, or lr<0.01");
    this.table = new Table({ label: "Leaderboard", sortKey: "sort", empty: "There are no trials to show." });
    this.failed = h("div");
    this.failedSection = section("Failed trials", this.failed);
    this.items = new Parts(() => h("details", { className: "failure" }));
    this.count = h(
      "select",
      { ariaLabel: "Trials to overlay" },
      OVERLAID.map((count) => h("option", { value: count }, `the table's first ${count}`)),
    );
    this.showCount = bind(this.count, "top", String(OVERLAID[0]));
    this.countLabel = h("label", { className: "faint" }, "Overlay ", this.count);
    this.filter.element.append(this.countLabel);
    this.panel = new Panel({
      parameters: ParametersTab.bind(null, this),
      charts: ChartsTab,
      media: MediaTab,
      config: ConfigTab,
      ...app.source.sweepTabs,
    });
    this.element = h(
      "div",
      { className: "comparing" },
      this.best,
      this.filter.element,
      this.table.element,
      this.failedSection,
      this.panel.element,
    );
  }

  downloads() {
    return [
      ["Trials as CSV", "trials"],
      ["Metrics as CSV", "metrics"],
    ];
  }

  summary(facts) {
    const counts = new Map();
    for (const name of facts.order) {
      const { state } = facts[`trial ${name}`];
      counts.set(state, (counts.get(state) ?? 0) + 1);
    }
    return [
      ["trials", [...counts].map(([state, count]) => `${count} ${state}`).join(", ")],
      ["goal", `${facts.mode === "min" ? "lowest" : "highest"} ${facts.metric}`],
      ["done", facts.state !== "finished" && `${Math.floor(100 * facts.progress)}%`],
      ["time", facts.seconds > 0 && duration(facts.seconds)],
    ];
  }

  async load(facts) {
    this.showTable(facts);
    await this.panel.load(this.overlaid());
  }

  show(facts) {
    setText(this.best, facts.best_text ? `Best: ${facts.best_text}.` : "");
    this.showTable(facts);
    this.showFailures();
    this.showCount();
    this.countLabel.hidden = this.panel.name === "parameters" || address.all("run").length > 0;
    this.panel.names = Object.keys(this.panel.kinds).filter((name) => name !== "log" || facts.logs.length);
    this.panel.show(this.overlaid());
  }

  showTable(facts) {
    this.facts = facts;
    const isRepeated = facts.order.some((name) => facts[`trial ${name}`].repeat);
    this.trials = facts.order.map((name, at) => {
      const trial = facts[`trial ${name}`];
      return {
        ...trial,
        id: `${this.path}/${name}`,
        title: name,
        rank: at + 1,
        score: isRepeated ? trial.mean : trial.best?.value,
      };
    });
    const textOf = (row) =>
      [row.name, row.state, row.cause, ...Object.values(row.params).filter((each) => typeof each === "string")].join(
        " ",
      );
    const drawn = boxes();
    const inBoxes = this.trials.filter((trial) => drawn.every((box) => isInBox(trial, box)));
    this.chosen = this.filter.apply(inBoxes, drawn.length ? "boxed trial" : "trial", textOf, (row, key) =>
      this.valueOf(row, key),
    );
    this.table.show(this.columns(isRepeated), this.chosen);
  }

  valueOf(trial, key) {
    if (key === "best" || key === this.facts.metric) return trial.best?.value;
    const column = ["state", "step", "rank", "mean"].includes(key) ? trial[key] : own(trial.metrics, key)?.value;
    const values = { ...trial.params, ...trial.repeated };
    return column ?? own(values, `params.${key}`) ?? own(values, key);
  }

  columns(isRepeated) {
    const { trials, facts } = this;
    const spread = (found, digits) =>
      text(found.mean, digits) + (found.std === null ? "" : ` ± ${Number(found.std.toPrecision(2))}`);
    const further = keysOf(trials.map((trial) => trial.metrics)).map((key) => [
      isRepeated && {
        key: `mean ${key}`,
        value: (row) => row.metrics[key].mean,
        facts: (row) => row.metrics[key],
        show: (row, digits) => spread(row.metrics[key], digits),
      },
      { key: `metric ${key}`, title: key, value: (row) => row.metrics[key].value },
    ]);
    const settings = (part) =>
      keysOf(trials.map((trial) => trial[part])).map((key) => settingColumn(key, (row) => row[part]));
    const donors = (row) => row.lineage.map((each) => `${each.donor} at step ${each.step}`).join(", ");
    return present([
      tickColumn(this.colours),
      { key: "rank", title: "#", value: (row) => row.rank },
      linkColumn("trial", shortNames(trials.map((trial) => trial.name)), (row) => row.id),
      stateColumn((row) => row.cause),
      isRepeated && {
        key: "mean",
        value: (row) => row.mean,
        facts: (row) => row.mean_text,
        show: (row) => row.mean_text,
      },
      { key: "best", title: facts.metric, value: (row) => row.best?.value },
      { key: "at step", value: (row) => row.best?.step },
      { key: "steps", value: (row) => row.step },
      further,
      settings("params"),
      settings("repeated"),
      trials.some((trial) => trial.lineage.length) && { key: "took the state of", value: donors },
    ]);
  }

  // The ticked trials, or else the table's first.
  overlaid() {
    if (this.panel.name === "log") return [{ path: this.path }];
    const ticked = new Set(address.all("run"));
    const count = Number(address.get("top")) || OVERLAID[0];
    const begun = this.table.sorted.filter((trial) => trial.step > 0 || trial.state === "running");
    const trials = ticked.size ? this.trials.filter((trial) => ticked.has(trial.id)) : begun.slice(0, count);
    this.colours.keepFor(trials.map((trial) => trial.id));
    return trials.map((trial) => ({
      path: trial.id,
      title: trial.name,
      label: trial.name,
      colour: this.colours.of(trial.id),
      metric: this.facts.metric,
      restarts: trial.lineage.map((each) => ({ step: each.step, cause: `It took the state of ${each.donor}.` })),
      // Nothing is asked again of a trial that has ended.
      settled: hasEnded(trial) && `${this.facts.identity} ${trial.endings}`,
    }));
  }

  showFailures() {
    const failed = this.trials.filter((trial) => trial.error).slice(0, MOST_FAILURES);
    const items = this.items.of(failed.map((trial) => trial.name));
    failed.forEach((trial, at) =>
      fill(items[at], trial.error, () => {
        const lines = trial.error.trim().split("\n");
        const gist = trial.cause === "hang" ? lines[0] : lines.at(-1);
        return [
          h("summary", {}, h("a", { href: address.of(trial.id) }, trial.name), `: ${gist}`),
          h("pre", { className: "card" }, trial.error),
        ];
      }),
    );
    arrange(this.failed, items);
    this.failedSection.hidden = !failed.length;
  }

  close() {
    this.panel.close();
  }
}
