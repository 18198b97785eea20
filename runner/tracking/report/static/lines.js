// A chart of curves: smoothed, on a linear or a log scale, and with a gap and a mark where a value cannot be drawn.

const MOST_IN_A_TIP = 12;

// An exponential mean without its bias towards zero, as TensorBoard's. Where points were thinned out, it takes their
// stretch's mean, and `weight` is what is kept over `usual` steps.
function smoothed({ step, y, mean }, weight, usual) {
  let sum = 0;
  let total = 0;
  return y.map((value, at) => {
    const kept = weight ** (at ? (step[at] - step[at - 1]) / usual : 1);
    sum *= kept;
    total *= kept;
    if (!Number.isFinite(value)) return value;
    sum += (1 - kept) * (Number.isFinite(mean?.[at]) ? mean[at] : value);
    total += 1 - kept;
    return sum / total;
  });
}

// The steps between two points in view, on the coarsest line. All share it, or equal curves would be smoothed apart.
function usualDistance(lines, range) {
  const distances = lines.map(({ x, step }) => {
    const [first, last] = range ? range.map((edge) => nearest(x, edge)) : [0, x.length - 1];
    return last - first > 1 ? (step[last] - step[first]) / (last - first) : 1;
  });
  return Math.max(1, ...distances);
}

// The place of the value in `sorted` that is nearest to `wanted`.
function nearest(sorted, wanted) {
  let [low, high] = [0, sorted.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (sorted[middle] <= wanted) low = middle;
    else high = middle;
  }
  return wanted - sorted[low] <= sorted[high] - wanted ? low : high;
}

// A line is {label, colour, x, y, step, mean, restarts}, and the first is drawn on top.
// The options are {xTitle, xType, isLog, smoothing, unit, fromZero, note, range}.
class LineChart extends Plot {
  show(facts, makeLines, options) {
    if (this.options && (this.options.isLog !== options.isLog || this.options.xTitle !== options.xTitle)) {
      this.zooms++;
      this.reset.hidden = true;
    }
    this.options = options;
    this.draw([facts, options], () => {
      this.lines = makeLines().filter((line) => line.x.length);
      const usual = options.smoothing > 0 && usualDistance(this.lines, options.range);
      for (const line of this.lines) line.shown = usual ? smoothed(line, options.smoothing, usual) : line.y;
      const marks = this.lines.map((line) => this.marksOf(line));
      this.explain(marks.flatMap((trace) => trace.marker.symbol));
      const backwards = [...this.lines].reverse();
      const raw =
        options.smoothing > 0
          ? backwards.map((line) => ({ ...this.traceOf(line, line.y), opacity: 0.2, hoverinfo: "skip" }))
          : [];
      const traces = [
        ...raw,
        ...backwards.map((line) => this.traceOf(line, line.shown)),
        ...marks.filter((trace) => trace.x.length),
      ];
      return { traces, layout: this.layoutOf() };
    });
  }

  canDraw(value) {
    return Number.isFinite(value) && (!this.options.isLog || value > 0);
  }

  traceOf(line, values) {
    const y = values.map((value) => (this.canDraw(value) ? value : null));
    // A point between two gaps has no line to be seen by.
    const isAlone = (at) => y[at] !== null && (y[at - 1] ?? null) === null && (y[at + 1] ?? null) === null;
    const sizes = y.map((_, at) => (isAlone(at) ? 6 : 0));
    return {
      x: line.x,
      y,
      mode: sizes.some(Boolean) ? "lines+markers" : "lines",
      connectgaps: false,
      line: { color: line.colour, width: this.lines.length > 20 ? 1 : 1.6 },
      marker: { color: line.colour, size: sizes, opacity: 1, line: { width: 0 } },
    };
  }

  marksOf(line) {
    const places = [...line.y.keys()].filter((at) => !this.canDraw(line.y[at]) || !this.canDraw(line.shown[at]));
    const isLow = (at) => Number.isFinite(line.y[at]);
    return {
      x: places.map((at) => line.x[at]),
      y: places.map((at) => (isLow(at) ? 0.03 : 0.97)),
      yaxis: "y2",
      mode: "markers",
      marker: { color: line.colour, size: 7, symbol: places.map((at) => (isLow(at) ? "triangle-down" : "x")) },
    };
  }

  explain(symbols) {
    const notes = [
      symbols.includes("x") && "✕ NaN or infinite",
      symbols.includes("triangle-down") && "▼ zero or below, which a log scale cannot show",
      this.restarts().length > 0 && "┊ restart",
      this.options.note,
    ];
    setText(this.note, notes.filter(Boolean).join("   "));
  }

  restarts() {
    if (this.lines.length > MOST_IN_A_TIP) return [];
    return this.lines.flatMap((line) => (line.restarts ?? []).map((each) => [line, each])).slice(-100);
  }

  layoutOf() {
    const { xTitle, xType, isLog, unit, fromZero } = this.options;
    const values = this.lines.flatMap((line) => line.y);
    const yaxis = { ticksuffix: unit ?? "", showticklabels: values.some((value) => this.canDraw(value)) };
    return {
      uirevision: "lines",
      hovermode: this.lines.length > MOST_IN_A_TIP ? "closest" : "x",
      hoverdistance: -1,
      xaxis: axis({
        type: xType ?? "linear",
        title: { text: xTitle, standoff: 4 },
        exponentformat: "SI",
        minexponent: 4,
      }),
      yaxis: isLog
        ? logAxis(values, yaxis)
        : axis({ type: "linear", rangemode: fromZero ? "tozero" : "normal", ...yaxis }),
      yaxis2: edgeAxis(),
      shapes: this.restarts().map(([line, { x }]) => ({
        type: "line",
        x0: x,
        x1: x,
        yref: "paper",
        y0: 0,
        y1: 1,
        opacity: 0.6,
        line: { color: line.colour, width: 1, dash: "dot" },
      })),
    };
  }

  onTip(event) {
    const point = event.points[0];
    const isCrowded = this.lines.length > MOST_IN_A_TIP;
    const lines = isCrowded ? this.lines.filter((line) => line.colour === point.data.marker.color) : this.lines;
    const wanted = isCrowded ? point.data.x[point.pointNumber] : event.xvals[0];
    const digits = Math.max(5, digitsFor(this.lines.flatMap((line) => line.y)) + 1);
    return lines.map((line) => {
      const at = nearest(line.x, wanted);
      const smooth =
        line.shown === line.y || !Number.isFinite(line.y[at]) ? "" : ` (smoothed ${text(line.shown[at], digits)})`;
      const restarts = (line.restarts ?? []).filter((each) => nearest(line.x, each.x) === at);
      return [
        h(
          "div",
          {},
          swatch(line.colour),
          h("b", {}, text(line.y[at], digits), this.options.unit),
          `${smooth} ${line.label}, ${this.placeOf(line, at)}`,
        ),
        restarts.map((each) => h("div", { className: "faint" }, `Restart at step ${each.step}. ${each.cause}`)),
      ];
    });
  }

  placeOf(line, at) {
    const { xTitle, xType } = this.options;
    if (xType === "date") return new Date(line.x[at]).toISOString().slice(0, 19).replace("T", " ");
    return xTitle === "step" ? `step ${line.step[at]}` : `step ${line.step[at]}, ${xTitle} ${text(line.x[at])}`;
  }
}
