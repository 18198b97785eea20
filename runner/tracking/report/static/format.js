// Numbers, times, names and colours, as they are shown.

const PALETTE = [
  "#2f6fed",
  "#ee7c1b",
  "#1a9e5f",
  "#d8385e",
  "#8b5cf6",
  "#0eaac0",
  "#b59a12",
  "#e35fc0",
  "#8a5a3c",
  "#6b7a90",
];
const NATURALLY = new Intl.Collator("en", { numeric: true, sensitivity: "accent" }); // 4ep comes before 10ep

function colourAt(place) {
  // The golden angle never comes back to a hue.
  return PALETTE[place] ?? `hsl(${((place * 137.508) % 360).toFixed(1)}, 62%, ${[42, 54, 64][place % 3]}%)`;
}

// Each name keeps its colour for as long as it is shown, and no two share one.
class Colours {
  constructor() {
    this.places = new Map();
  }

  keepFor(names) {
    const wanted = new Set(names);
    for (const name of this.places.keys()) if (!wanted.has(name)) this.places.delete(name);
    const taken = new Set(this.places.values());
    let free = 0;
    for (const name of names) {
      if (this.places.has(name)) continue;
      while (taken.has(free)) free++;
      this.places.set(name, free++);
    }
  }

  of(name) {
    return this.places.has(name) ? colourAt(this.places.get(name)) : null;
  }
}

// The significant digits that tell these values apart: four, and more where they lie close together.
function digitsFor(values) {
  let low = Infinity;
  let high = -Infinity;
  for (const value of values) {
    if (!Number.isFinite(value)) continue;
    low = Math.min(low, value);
    high = Math.max(high, value);
  }
  if (!(high > low)) return 4;
  const shared = Math.floor(Math.log10(Math.max(-low, high) / (high - low)));
  return Math.min(12, Math.max(4, 3 + shared));
}

function text(value, digits = 4) {
  if (value === null || value === undefined) return "";
  if (typeof value !== "number") return typeof value === "string" ? value : JSON.stringify(value);
  if (!Number.isFinite(value) || (Number.isInteger(value) && Math.abs(value) < 1e15)) return String(value);
  if (Math.abs(value) < 1e7) digits = Math.max(digits, Math.floor(Math.log10(Math.abs(value))) + 1); // no digit becomes a 0
  let short = Number(value.toPrecision(digits));
  // An accuracy of 0.99999 must not read as 1, nor 99.9996 as 100.
  while ([1, 100].includes(Math.abs(short)) && digits < 12) short = Number(value.toPrecision(++digits));
  return Math.abs(short) < 1e-4 || Math.abs(short) >= 1e7 ? short.toExponential() : String(short);
}

function exact(value) {
  return typeof value === "string" ? value : (JSON.stringify(value) ?? "");
}

function size(bytes) {
  const power = Math.min(4, Math.max(1, Math.floor(Math.log2(bytes || 1) / 10)));
  return `${(bytes / 1024 ** power).toFixed(1)} ${["", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function duration(seconds) {
  if (seconds < 90) return `${seconds.toFixed(0)} s`;
  if (seconds < 5400) return `${(seconds / 60).toFixed(0)} min`;
  return seconds < 172800 ? `${(seconds / 3600).toFixed(1)} h` : `${(seconds / 86400).toFixed(0)} days`;
}

function age(created) {
  const seconds = (Date.now() - Date.parse(created)) / 1000;
  if (Number.isNaN(seconds)) return "";
  return seconds < 90 ? "just now" : `${duration(seconds)} ago`;
}

function plural(count, word) {
  return `${count.toLocaleString("en")} ${word}${count === 1 ? "" : "s"}`;
}

function withoutParams(key) {
  return key.replace(/^params\./, "");
}

// A label for each name. Long ones lose the stretches in which they are alike, and keep the words where they part.
function shortNames(names, room = innerWidth < 700 ? 24 : 46) {
  const words = new Map(names.map((name) => [name, name.match(/[\p{L}\p{N}.]{1,16}[^\p{L}\p{N}.]?|./gsu) ?? []]));
  const following = new Map(); // from a start of a name to the words that come next
  const spread = new Map(); // how many names have a word
  for (const parts of words.values()) {
    for (const word of new Set(parts)) spread.set(word, (spread.get(word) ?? 0) + 1);
    let start = "";
    for (const word of parts) {
      following.set(start, (following.get(start) ?? new Set()).add(word));
      start += word;
    }
    following.set(start, (following.get(start) ?? new Set()).add(""));
  }
  const labels = new Map(
    names.map((name) => [name, name.length <= room ? name : cut(words.get(name), following, spread, room)]),
  );
  const uses = new Map();
  for (const label of labels.values()) uses.set(label, (uses.get(label) ?? 0) + 1);
  for (const [name, label] of labels) if (uses.get(label) > 1) labels.set(name, name);
  return labels;
}

function cut(words, following, spread, room) {
  const forks = [];
  let start = "";
  words.forEach((word, at) => {
    if (following.get(start).size > 1) forks.push(at);
    start += word;
  });
  const kept = new Set(forks);
  const label = () => words.map((word, at) => (kept.has(at) ? word : at === 0 || kept.has(at - 1) ? "…" : "")).join("");
  const keep = (at) => {
    const isNew = !kept.has(at);
    kept.add(at);
    if (!isNew || label().length <= room || kept.size === 1) return true;
    kept.delete(at);
    return false;
  };
  // First the start, which says what the run is. Then the words that its lookalikes lack, and then the rest.
  const places = [...words.keys()];
  const alike = spread.get(words[Math.max(0, (forks.at(-1) ?? 0) - 1)]);
  keep(0);
  places.filter((at) => forks.length && at > forks.at(-1) && spread.get(words[at]) < alike).every(keep);
  places.every(keep);
  return label();
}
