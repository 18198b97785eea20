// A sweep's Parameters tab: parallel coordinates, each parameter's importance, and the score against each.
//
// Plotly's own parallel coordinates need WebGL, and have neither a log scale nor a hover. These are plain lines.

const SHADES = ["#f08a1d", "#cf6a52", "#a85a85", "#7a5cae", "#4d6cc4", "#5f86b8", "#7389a6", "#7f8794"]; // from the best
const UNSCORED = "#d8385e";
const MOST_LABELS = 12;
const SCORE = "/score"; // as a key, beside the parameters'

// How one parameter's values lie along an axis: by their size, by its logarithm, or as a list of choices.
function scaleOf(values, described) {
  const kind = Object.keys(described ?? {})[0] ?? "";
  const isNumeric = values.every((value) => typeof value === "number");
  const distinct = [...new Map(values.map((value) => [exact(value), value])).values()];
  if (!isNumeric || distinct.length < 2 || (["choice", "grid"].includes(kind) && distinct.length <= MOST_LABELS)) {
    const names = (isNumeric ? distinct.sort((a, b) => a - b) : distinct.sort((a, b) => exact(a).localeCompare(exact(b)))).map(exact);
    const labels = shortNames(names, 18);
    const digits = digitsFor(distinct);
    const share = (at) => (names.length > 1 ? at / (names.length - 1) : 0.5);
    const stride = Math.ceil(names.length / MOST_LABELS);
    return {
      choices: names,
      within: (from, to) => [names.filter((_, at) => share(at) >= from && share(at) <= to)],
      place: (value) => share(names.indexOf(exact(value))),
      ticks: names.map((name, at) => [share(at), isNumeric ? text(Number(name), digits) : labels.get(name)]).filter((_, at) => at % stride === 0),
    };
  }
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const isLog = low > 0 && (kind.includes("log") || (!described && high / low > 1000));
  const to = isLog ? Math.log : (value) => value;
  const place = (value) => (to(value) - to(low)) / (to(high) - to(low));
  const inner = roundValues(low, high, isLog).filter((value) => place(value) > 0.08 && place(value) < 0.92);
  const marks = [low, ...inner.filter((value) => Number.isInteger(value) || !values.every(Number.isInteger)), high];
  const at = (share) => Number((isLog ? low * (high / low) ** share : low + share * (high - low)).toPrecision(digitsFor(values)));
  return { isLog, place, within: (from, to) => [at(from), at(to)], ticks: marks.map((value) => [place(value), text(value, digitsFor(values) - 1)]) };
}

// About five, from below `low` to above `high`.
function roundValues(low, high, isLog) {
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const count = (length, value) => Array.from({ length }, (_, at) => Number(value(at).toPrecision(12)));
  if (isLog && high / low > 300) return count(7, (at) => 10 ** (first + at * Math.ceil((last - first) / 6)));
  if (isLog && high / low > 10) return count(2 * (last - first), (at) => [1, 3][at % 2] * 10 ** (first + (at >> 1)));
  const unit = 10 ** Math.floor(Math.log10((high - low) / 5));
  const step = unit * ([1, 2, 5].find((each) => (high - low) / (each * unit) <= 6) ?? 10);
  return count(8, (at) => (Math.floor(low / step) + at) * step);
}

// The address has a box on an axis as [key, lowest, highest], or as [key, choices].
function boxes() {
  return address.all("box").flatMap((each) => {
    try {
      const [key, ...bounds] = JSON.parse(each);
      return [[key, ...bounds]];
    } catch {
      return []; // a link that was cut short
    }
  });
}

function isInBox(trial, [key, low, high]) {
  const value = key === SCORE ? trial.score : own(trial.params, key);
  return Array.isArray(low) ? low.includes(exact(value)) : typeof value === "number" && value >= low && value <= high;
}

function trialTip(trial, metric) {
  return [
    h("div", {}, swatch(trial.shade), h("b", {}, text(trial.score, 6) || "no"), ` ${metric}, ${trial.name}`),
    Object.entries(trial.params).map(([key, value]) => h("div", { className: "faint" }, `${withoutParams(key)} = ${text(value) || exact(value)}`)),
  ];
}

class TrialPlot extends Plot {
  constructor(title, sweep, ...controls) {
    super(title, () => app.changed(), ...controls);
    this.sweep = sweep;
  }

  trialAt(point) {
    return this.trials?.[point.customdata];
  }

  onTip({ points: [point] }) {
    return this.trialAt(point) && trialTip(this.trialAt(point), this.metric);
  }

  onPick(point) {
    if (this.trialAt(point)) location.hash = address.of(this.trialAt(point).id);
  }
}

class ParallelChart extends TrialPlot {
  constructor(sweep) {
    const clear = h("button", { className: "small", onclick: () => address.set({ box: [] }) }, "Show all");
    super("Parallel coordinates", sweep, clear);
    this.clear = clear;
    this.element.classList.add("parallel");
    this.element.insertBefore(h("div", { className: "sideways" }, this.area), this.note);
    setText(this.note, "Drag a box over an axis to narrow the leaderboard. Click a point to open its trial.");
  }

  // A box takes the place of an earlier one on its axis.
  onSelect({ range }) {
    this.zooms++; // which takes Plotly's own box away
    if (!range) return app.changed();
    const [[left, right], [from, to]] = [range.x, range.y].map((ends) => ends.toSorted((a, b) => a - b));
    const drawn = this.axes.filter((_, at) => at >= left && at <= right).map(({ key, scale }) => [key, ...scale.within(from, to)]);
    const others = boxes().filter(([key]) => !drawn.some((box) => box[0] === key));
    address.set({ box: [...others, ...drawn].map((box) => JSON.stringify(box)) });
  }

  update(trials, keys, facts) {
    this.metric = facts.metric;
    this.clear.hidden = !boxes().length;
    this.area.style.minWidth = `${110 * (keys.length + 1)}px`;
    this.draw(trials.map((each) => [each.name, each.score, each.params, each.isChosen]), () => {
      this.trials = trials;
      const axes = keys.map((key) => ({ key, title: withoutParams(key), value: (trial) => own(trial.params, key), described: own(facts.space, key) }));
      for (const each of axes) each.scale = scaleOf(trials.map(each.value).filter((value) => value !== undefined), each.described);
      axes.push({ key: SCORE, title: facts.metric, value: (trial) => trial.score, scale: this.scoreScale(facts.mode) });
      this.axes = axes;
      return { traces: this.tracesOf(axes), layout: this.layoutOf(axes) };
    });
  }

  // Trials with no score end beyond the worst one.
  scoreScale(mode) {
    const scores = this.trials.map((trial) => trial.score).filter((score) => score !== null);
    const scale = scaleOf(scores);
    if (scores.length === this.trials.length) return scale;
    const beyond = mode === "min" ? 1.1 : -0.1;
    return { ...scale, place: (score) => (score === null ? beyond : scale.place(score)), ticks: [...scale.ticks, [beyond, "no score"]] };
  }

  // One trace for each shade draws 500 trials many times faster than one for each trial.
  tracesOf(axes) {
    const placed = (trial) => axes.map(({ value, scale }) => (value(trial) === undefined ? null : scale.place(value(trial))));
    const opacity = this.trials.filter((each) => each.isChosen).length > 60 ? 0.45 : 0.85;
    const lines = (trials, line, share) => ({
      mode: "lines",
      hoverinfo: "skip",
      x: trials.flatMap(() => [...axes.keys(), null]),
      y: trials.flatMap((trial) => [...placed(trial), null]),
      opacity: share,
      line,
    });
    const chosen = this.trials.filter((each) => each.isChosen);
    const backwards = chosen.toReversed();
    return [
      lines(this.trials.filter((each) => !each.isChosen), { color: themed("--line"), width: 1 }, 0.6),
      ...[UNSCORED, ...SHADES.toReversed()].map((color) => lines(chosen.filter((each) => each.shade === color), { color, width: 1.2 }, color === SHADES[0] ? 0.9 : opacity)),
      lines(chosen.slice(0, 1), { color: chosen[0]?.shade, width: 3.5 }, 1),
      {
        mode: "markers",
        x: backwards.flatMap(() => [...axes.keys()]),
        y: backwards.flatMap(placed),
        customdata: backwards.flatMap((trial) => axes.map(() => trial.place)),
        marker: { size: 4, color: backwards.flatMap((trial) => axes.map(() => trial.shade)) },
      },
    ];
  }

  layoutOf(axes) {
    const labels = shortNames(axes.map((each) => each.title), 18);
    const tick = (x, [y, words]) => (
      { x, y, text: literal(words), showarrow: false, xanchor: "left", xshift: 4, bgcolor: themed("--card"), opacity: 0.9, font: { color: themed("--text") } }
    );
    const places = axes.at(-1).scale.ticks.map(([place]) => place);
    return {
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "select",
      xaxis: axis({ range: [-0.25, axes.length - 0.45], fixedrange: true, side: "top", gridcolor: themed("--faint"), showline: false,
        tickvals: [...axes.keys()], ticktext: axes.map((each) => literal(labels.get(each.title))), tickfont: { size: 12, color: themed("--text") } }),
      yaxis: { range: [Math.min(0, ...places) - 0.05, Math.max(1, ...places) + 0.05], fixedrange: true, visible: false },
      annotations: axes.flatMap(({ scale }, x) => scale.ticks.map((each) => tick(x, each))),
    };
  }
}

class ScoreChart extends TrialPlot {
  constructor(key, sweep) {
    super(withoutParams(key), sweep);
    this.key = key;
  }

  update(all, facts) {
    this.metric = facts.metric;
    setText(this.title, `${facts.metric} by ${withoutParams(this.key)}`);
    const trials = all.filter((trial) => trial.isChosen && own(trial.params, this.key) !== undefined).reverse();
    this.draw([all.length, trials.map((each) => [each.name, each.score, each.params[this.key], each.place])], () => {
      this.trials = all;
      const values = trials.map((trial) => trial.params[this.key]);
      const scale = scaleOf(values, own(facts.space, this.key));
      // Trials with the same choice are spread sideways a little, each by its own amount.
      const spread = (trial) => (((trial.point * 0.618) % 1) - 0.5) * (0.3 / Math.max(1, scale.choices.length - 1));
      const x = scale.choices ? trials.map((trial, at) => scale.place(values[at]) + spread(trial)) : values;
      let xaxis = scale.isLog ? logAxis(values) : axis({ type: "linear" });
      if (scale.choices) xaxis = axis({ type: "linear", tickvals: scale.ticks.map(([at]) => at), ticktext: scale.ticks.map(([, words]) => literal(words)) });
      const trace = (wanted, y, symbol) => ({
        mode: "markers",
        x: x.filter((_, at) => wanted(trials[at])),
        y: trials.filter(wanted).map(y),
        customdata: trials.filter(wanted).map((trial) => trial.place),
        marker: { symbol, size: trials.length > 100 ? 5 : 8, color: trials.filter(wanted).map((trial) => trial.shade) },
      });
      const scored = trace((trial) => trial.score !== null, (trial) => trial.score, "circle");
      const unscored = { ...trace((trial) => trial.score === null, () => 0.97, "x"), yaxis: "y2" };
      setText(this.note, unscored.x.length ? "✕ ended with no score" : "");
      return { traces: [scored, unscored], layout: { xaxis, yaxis: axis(), yaxis2: edgeAxis() } };
    });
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
    const unscored = all.filter((trial) => !Number.isFinite(trial.score) && hasEnded(trial)).map((trial) => ({ ...trial, score: null }));
    const trials = [...scored, ...unscored].map((trial, place) => (
      { ...trial, place, shade: place < scored.length ? shade(place) : UNSCORED, isChosen: isChosen.has(trial.name) }
    ));
    const keys = keysOf(trials.map((trial) => trial.params));
    this.empty.hidden = trials.length > 0;
    this.parallel.element.hidden = this.grid.hidden = !trials.length;
    if (!trials.length) return;
    this.parallel.update(trials, keys, facts);
    const charts = this.charts.of(keys);
    arrange(this.grid, [this.importance, ...charts.map((chart) => chart.element)]);
    charts.forEach((chart) => chart.update(trials, facts));
    const hasHeirs = all.some((trial) => trial.lineage.length);
    fill(this.importance, [facts.importance, hasHeirs], () => [h("h3", {}, "Importance"), this.sharesOf(facts.importance, hasHeirs)]);
  }

  sharesOf(importance, hasHeirs) {
    if (hasHeirs) return h("p", { className: "faint" }, "Under population-based training, a score is owed to all the values that led to it.");
    if (!importance) return h("p", { className: "faint" }, "It takes two parameters that vary, and two ended trials for each.");
    return h("dl", {}, Object.entries(importance).map(([key, share]) => [
      h("dt", { title: key }, withoutParams(key)),
      h("dd", {}, h("span", { style: `width: ${80 * share}%` }), `${Math.round(100 * share)}%`),
    ]));
  }

  close() {
    this.parallel.close();
    this.charts.close();
  }
}
