// Parallel coordinates of a sweep's trials.
//
// Plotly's own need WebGL, and have neither a log scale nor a hover. These are plain lines.

const SHADES = ["#f08a1d", "#cf6a52", "#a85a85", "#7a5cae", "#4d6cc4", "#5f86b8", "#7389a6", "#7f8794"]; // from the best
const UNSCORED = "#d8385e";

function trialTip(trial, metric) {
  return [
    h("div", {}, swatch(trial.shade), h("b", {}, text(trial.score, 6) || "no"), ` ${metric}, ${trial.name}`),
    Object.entries(trial.params).map(([key, value]) =>
      h("div", { className: "faint" }, `${withoutParams(key)} = ${text(value) || exact(value)}`),
    ),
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
    const drawn = this.axes
      .filter((_, at) => at >= left && at <= right)
      .map(({ key, scale }) => [key, ...scale.within(from, to)]);
    const others = boxes().filter(([key]) => !drawn.some((box) => box[0] === key));
    address.set({ box: [...others, ...drawn].map((box) => JSON.stringify(box)) });
  }

  update(trials, keys, facts) {
    this.metric = facts.metric;
    this.clear.hidden = !boxes().length;
    this.area.style.minWidth = `${110 * (keys.length + 1)}px`;
    this.draw(
      trials.map((each) => [each.name, each.score, each.params, each.isChosen]),
      () => {
        this.trials = trials;
        const axes = keys.map((key) => ({
          key,
          title: withoutParams(key),
          value: (trial) => own(trial.params, key),
          described: own(facts.space, key),
        }));
        for (const each of axes)
          each.scale = scaleOf(
            trials.map(each.value).filter((value) => value !== undefined),
            each.described,
          );
        axes.push({
          key: SCORE,
          title: facts.metric,
          value: (trial) => trial.score,
          scale: this.scoreScale(facts.mode),
        });
        this.axes = axes;
        return { traces: this.tracesOf(axes), layout: this.layoutOf(axes) };
      },
    );
  }

  // Trials with no score end beyond the worst one.
  scoreScale(mode) {
    const scores = this.trials.map((trial) => trial.score).filter((score) => score !== null);
    const scale = scaleOf(scores);
    if (scores.length === this.trials.length) return scale;
    const beyond = mode === "min" ? 1.1 : -0.1;
    return {
      ...scale,
      place: (score) => (score === null ? beyond : scale.place(score)),
      ticks: [...scale.ticks, [beyond, "no score"]],
    };
  }

  // One trace for each shade draws 500 trials many times faster than one for each trial.
  tracesOf(axes) {
    const placed = (trial) =>
      axes.map(({ value, scale }) => (value(trial) === undefined ? null : scale.place(value(trial))));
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
      lines(
        this.trials.filter((each) => !each.isChosen),
        { color: themed("--line"), width: 1 },
        0.6,
      ),
      ...[UNSCORED, ...SHADES.toReversed()].map((color) =>
        lines(
          chosen.filter((each) => each.shade === color),
          { color, width: 1.2 },
          color === SHADES[0] ? 0.9 : opacity,
        ),
      ),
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
    const labels = shortNames(
      axes.map((each) => each.title),
      18,
    );
    const tick = (x, [y, words]) => ({
      x,
      y,
      text: literal(words),
      showarrow: false,
      xanchor: "left",
      xshift: 4,
      bgcolor: themed("--card"),
      opacity: 0.9,
      font: { color: themed("--text") },
    });
    const places = axes.at(-1).scale.ticks.map(([place]) => place);
    return {
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "select",
      xaxis: axis({
        range: [-0.25, axes.length - 0.45],
        fixedrange: true,
        side: "top",
        gridcolor: themed("--faint"),
        showline: false,
        tickvals: [...axes.keys()],
        ticktext: axes.map((each) => literal(labels.get(each.title))),
        tickfont: { size: 12, color: themed("--text") },
      }),
      yaxis: {
        range: [Math.min(0, ...places) - 0.05, Math.max(1, ...places) + 0.05],
        fixedrange: true,
        visible: false,
      },
      annotations: axes.flatMap(({ scale }, x) => scale.ticks.map((each) => tick(x, each))),
    };
  }
}
