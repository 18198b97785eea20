// A sweep's Parameters tab: parallel coordinates, each parameter's importance, and the score against each.

class ScoreChart extends TrialPlot {
  constructor(key, sweep) {
    const toggle = logToggle(SCORE);
    super(withoutParams(key), sweep, h("label", {}, toggle, " log"));
    Object.assign(this, { key, toggle });
  }

  update(all, facts) {
    this.metric = facts.metric;
    setText(this.title, `${facts.metric} by ${withoutParams(this.key)}`);
    const trials = all.filter((trial) => trial.isChosen && own(trial.params, this.key) !== undefined).reverse();
    this.toggle.disabled = all.some((trial) => trial.score !== null && trial.score <= 0);
    const isLog = (this.toggle.checked = !this.toggle.disabled && address.all("log").includes(SCORE));
    this.draw(
      [isLog, all.length, trials.map((each) => [each.name, each.score, each.params[this.key], each.place])],
      () => {
        this.trials = all;
        const values = trials.map((trial) => trial.params[this.key]);
        const scale = scaleOf(values, own(facts.space, this.key));
        // Trials with the same choice are spread sideways a little, each by its own amount.
        const spread = (trial) => (((trial.point * 0.618) % 1) - 0.5) * (0.3 / Math.max(1, scale.choices.length - 1));
        const x = scale.choices ? trials.map((trial, at) => scale.place(values[at]) + spread(trial)) : values;
        let xaxis = scale.isLog ? logAxis(values, { nticks: 4 }) : axis({ type: "linear" });
        if (scale.choices)
          xaxis = axis({
            type: "linear",
            tickvals: scale.ticks.map(([at]) => at),
            ticktext: scale.ticks.map(([, words]) => literal(words)),
          });
        const trace = (wanted, y, symbol) => ({
          mode: "markers",
          x: x.filter((_, at) => wanted(trials[at])),
          y: trials.filter(wanted).map(y),
          customdata: trials.filter(wanted).map((trial) => trial.place),
          marker: {
            symbol,
            size: trials.length > 100 ? 5 : 8,
            color: trials.filter(wanted).map((trial) => trial.shade),
          },
        });
        const scored = trace(
          (trial) => trial.score !== null,
          (trial) => trial.score,
          "circle",
        );
        const unscored = {
          ...trace(
            (trial) => trial.score === null,
            () => 0.97,
            "x",
          ),
          yaxis: "y2",
        };
        setText(this.note, unscored.x.length ? "✕ ended with no score" : "");
        const yaxis = { ...(isLog ? logAxis(scored.y) : axis({ type: "linear" })), uirevision: String(isLog) };
        return { traces: [scored, unscored], layout: { xaxis, yaxis, yaxis2: edgeAxis() } };
      },
    );
  }
}

class ParametersTab {
  constructor(sweep) {
    Object.assign(this, { sweep, hasNoLegend: true });
    this.parallel = new ParallelChart(sweep);
    this.importance = h("div", { className: "card importance" });
    this.charts = new Parts((key) => new ScoreChart(key, sweep));
    this.grid = h("div", { className: "grid" });
    this.empty = h("p", { className: "faint" }, "No trial has ended or been scored yet.");
    this.element = h("div", {}, this.empty, this.parallel.element, this.grid);
  }

  show() {
    const { facts, trials: all, chosen } = this.sweep;
    const scored = all.filter((trial) => Number.isFinite(trial.score));
    const isChosen = new Set(chosen.map((trial) => trial.name));
    // The shades are narrow among the best, which are the ones to tell apart.
    const shade = (place) => SHADES[Math.floor(SHADES.length * (place / scored.length) ** 0.6)];
    const unscored = all
      .filter((trial) => !Number.isFinite(trial.score) && hasEnded(trial))
      .map((trial) => ({ ...trial, score: null }));
    const trials = [...scored, ...unscored].map((trial, place) => ({
      ...trial,
      place,
      shade: place < scored.length ? shade(place) : UNSCORED,
      isChosen: isChosen.has(trial.name),
    }));
    const keys = keysOf(trials.map((trial) => trial.params));
    this.empty.hidden = trials.length > 0;
    this.parallel.element.hidden = this.grid.hidden = !trials.length;
    if (!trials.length) return;
    this.parallel.update(trials, keys, facts);
    const charts = this.charts.of(keys);
    arrange(this.grid, [this.importance, ...charts.map((chart) => chart.element)]);
    charts.forEach((chart) => chart.update(trials, facts));
    const hasHeirs = all.some((trial) => trial.lineage.length);
    fill(this.importance, [facts.importance, hasHeirs], () => [
      h("h3", {}, "Importance"),
      this.sharesOf(facts.importance, hasHeirs),
    ]);
  }

  sharesOf(importance, hasHeirs) {
    if (hasHeirs)
      return h(
        "p",
        { className: "faint" },
        "Under population-based training, a score is owed to all the values that led to it.",
      );
    if (!importance)
      return h("p", { className: "faint" }, "It takes two parameters that vary, and two ended trials for each.");
    return h(
      "dl",
      {},
      Object.entries(importance).map(([key, share]) => [
        h("dt", { title: key }, withoutParams(key)),
        h("dd", {}, h("span", { style: `width: ${80 * share}%` }), `${Math.round(100 * share)}%`),
      ]),
    );
  }

  close() {
    this.parallel.close();
    this.charts.close();
  }
}
