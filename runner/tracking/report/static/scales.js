// Where a sweep's values lie along an axis, and the boxes that are drawn on those axes.

const MOST_LABELS = 12;
const SCORE = "/score"; // as a key, beside the parameters'

// How one parameter's values lie along an axis: by their size, by its logarithm, or as a list of choices.
function scaleOf(values, described) {
  const kind = Object.keys(described ?? {})[0] ?? "";
  const isNumeric = values.every((value) => typeof value === "number");
  const distinct = [...new Map(values.map((value) => [exact(value), value])).values()];
  if (!isNumeric || distinct.length < 2 || (["choice", "grid"].includes(kind) && distinct.length <= MOST_LABELS)) {
    const names = (
      isNumeric ? distinct.sort((a, b) => a - b) : distinct.sort((a, b) => exact(a).localeCompare(exact(b)))
    ).map(exact);
    const labels = shortNames(names, 18);
    const digits = digitsFor(distinct);
    const share = (at) => (names.length > 1 ? at / (names.length - 1) : 0.5);
    const stride = Math.ceil(names.length / MOST_LABELS);
    return {
      choices: names,
      within: (from, to) => [names.filter((_, at) => share(at) >= from && share(at) <= to)],
      place: (value) => share(names.indexOf(exact(value))),
      ticks: names
        .map((name, at) => [share(at), isNumeric ? text(Number(name), digits) : labels.get(name)])
        .filter((_, at) => at % stride === 0),
    };
  }
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const isLog = low > 0 && (kind.includes("log") || (!described && high / low > 1000));
  const to = isLog ? Math.log : (value) => value;
  const place = (value) => (to(value) - to(low)) / (to(high) - to(low));
  const inner = roundValues(low, high, isLog).filter((value) => place(value) > 0.08 && place(value) < 0.92);
  const marks = [low, ...inner.filter((value) => Number.isInteger(value) || !values.every(Number.isInteger)), high];
  const at = (share) =>
    Number((isLog ? low * (high / low) ** share : low + share * (high - low)).toPrecision(digitsFor(values)));
  return {
    isLog,
    place,
    within: (from, to) => [at(from), at(to)],
    ticks: marks.map((value) => [place(value), text(value, digitsFor(values) - 1)]),
  };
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
