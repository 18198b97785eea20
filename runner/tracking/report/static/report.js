// The report: runs side by side, or a sweep.

const grid = (cards) => h("div", { className: "grid" }, cards);
const section = (title, ...parts) => parts.flat(Infinity).some(Boolean) && [h("h2", {}, title), parts];
const named = (each) => ({ value: each.name, shown: [swatch(each.colour), each.name] });
const keysOf = (items, part) => [...new Set(items.flatMap((each) => Object.keys(each[part])))];
const own = (object, key) => (Object.hasOwn(object, key) ? object[key] : undefined);
const size = (bytes) => (bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${(bytes / 2 ** 20).toFixed(1)} MiB`);
const clock = (seconds) => (seconds < 100 ? `${seconds.toFixed(0)} s` : seconds < 6000 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`);

function state(each) {
  const label = each.state + (each.cause ? ` (${each.cause})` : "");
  return { value: label, shown: h("span", { className: each.state, title: each.error ?? each.reason ?? "" }, label) };
}

// What has one value in every run, such as a test score, reads better in a table than as a curve.
function curves(items, metric) {
  const keys = keysOf(items, "curves").sort((a, b) => (b === metric) - (a === metric) || a.localeCompare(b));
  const having = (key) => items.filter((each) => own(each.curves, key)?.[0].length);
  const isSingle = (key) => key !== metric && having(key).every((each) => each.curves[key][0].length + each.curves[key][2].length < 2);
  const drawn = keys.filter((key) => !isSingle(key)).map((key) =>
    chart(key, having(key).map((each) => ({ ...each, x: each.curves[key][0], y: each.curves[key][1], marks: each.restarts, broken: each.curves[key][2] }))));
  const single = keys.filter((key) => isSingle(key) && having(key).length);
  const rows = items.map((each) => [named(each), ...single.map((key) => own(each.curves, key)?.[1][0])]);
  return [section("Curves", drawn.length > 0 && grid(drawn)), section("Logged once", single.length > 0 && table(["", ...single], rows))];
}

function shown(entry) {
  if (entry.type === "text") return h("pre", {}, entry.text);
  if (entry.type === "histogram") {
    const x = entry.edges.flatMap((edge) => [edge, edge]), y = [0, ...entry.counts.flatMap((count) => [count, count]), 0];
    return chart("count", [{ name: "in this bin", colour: PALETTE[0], x, y }], { xName: "value" });
  }
  if (!entry.source) return h("p", {}, `Not in this page: ${entry.path}`);
  return entry.source.startsWith("data:video") ? h("video", { src: entry.source, controls: true }) : h("img", { src: entry.source, alt: entry.caption ?? "" });
}

function mediaCard(title, entries) {
  const [step, view] = [h("span"), h("div")];
  const slider = h("input", { type: "range", max: entries.length - 1, value: entries.length - 1, ariaLabel: "step", hidden: entries.length < 2 });
  slider.oninput = () => {
    const entry = entries[slider.value];
    step.textContent = `step ${entry.step}`;
    view.replaceChildren(shown(entry), h("div", { className: "faint" }, entry.caption));
  };
  slider.oninput();
  return h("div", { className: "card media" }, h("div", { className: "head" }, h("h3", { title }, title), step), view, slider);
}

function timeCard(run) {
  const parts = Object.entries(run.time.shares).map(([name, share], at) => ({ name, share, colour: PALETTE[at] })).filter((each) => each.share >= 0.005);
  const { samples_per_second: rate, peak_memory: memory, peak_gpu_memory: gpu } = run.time;
  const facts = [clock(run.time.seconds), rate && `${text(rate)} samples/s`, memory && size(memory), gpu && `GPU ${size(gpu)}`];
  return h("div", { className: "card" },
    h("div", { className: "head" }, h("h3", {}, run.name), h("span", {}, facts.filter(Boolean).join(" · "))),
    h("div", { className: "bar" }, parts.map((each) => h("div", { style: `flex: ${each.share}; background: ${each.colour}` }))),
    h("div", { className: "key" }, parts.map((each) => [h("span", { className: "part" }, swatch(each.colour), `${each.name} ${Math.round(100 * each.share)}%`), " "])),
    run.time.advice.map((line) => h("p", {}, line)));
}

function runsPage(runs) {
  runs.forEach((run, at) => (run.colour = PALETTE[at % PALETTE.length]));
  const names = runs.map((run) => run.name), keys = keysOf(runs, "config");
  const config = (chosen) => table(["key", ...names], chosen.map((key) => [key, ...runs.map((run) => own(run.config, key))]));
  const differing = keys.filter((key) => runs.some((run) => own(run.config, key) !== own(runs[0].config, key)));
  const details = (title, content) => h("details", {}, h("summary", {}, title), content);
  const media = runs.flatMap((run) => Object.entries(run.media).map(([key, entries]) => mediaCard(runs.length > 1 ? `${key} · ${run.name}` : key, entries)));
  const saved = runs.flatMap((run) => run.checkpoints.map((each) =>
    [named(run), each.step, own(each.scores, run.best?.metric), { value: each.bytes, shown: size(each.bytes) }, each.step === run.best?.step ? "best" : ""]));
  const restarts = runs.flatMap((run) => run.restarts.map((each) => [named(run), each.step, each.cause]));
  return [
    table(["run", "state", "step", "metric", "best", "at step", "attempts", "created"], runs.map((run) =>
      [named(run), state(run), run.step, run.best?.metric, run.best?.value, run.best?.step, run.attempts, run.created.slice(0, 16).replace("T", " ")])),
    runs.filter((run) => run.error).map((run) => section(`Why ${run.name} failed`, h("pre", { className: "card" }, run.error))),
    curves(runs, runs[0].best?.metric),
    section("Pictures, video and text", media.length > 0 && grid(media)),
    section("Restarts, dashed in the curves", restarts.length > 0 && table(["run", "from step", "cause"], restarts)),
    section("Time", runs.some((run) => run.time) && grid(runs.filter((run) => run.time).map(timeCard))),
    section(differing.length ? "Config differences" : "Config", differing.length > 0 && config(differing), details("The whole config", config(keys))),
    section("Checkpoints", saved.length > 0 && table(["run", "step", "score", "size", ""], saved)),
    section("Provenance", table(["", ...names], keysOf(runs, "provenance").map((key) => [key, ...runs.map((run) => run.provenance[key])])),
      runs.filter((run) => run.diff).map((run) => details(`Uncommitted changes of ${run.name}`, h("pre", { className: "card" }, run.diff)))),
  ];
}

function scatter(sweep, key) {
  const trials = sweep.trials.filter((each) => each.best && own(each.params, key) !== undefined);
  const kind = Object.keys(own(sweep.space, key) ?? {})[0] ?? "", values = trials.map((each) => each.params[key]);
  const numeric = values.every((value) => typeof value === "number");
  const few = !numeric || (["choice", "grid"].includes(kind) && new Set(values).size <= 8);
  const labels = few ? [...new Set(numeric ? values.sort((a, b) => a - b).map(text) : values.map(text).sort())] : undefined;
  const place = (each) => (few ? labels.indexOf(text(each.params[key])) + (((each.point * 0.618) % 1) - 0.5) * 0.3 : each.params[key]);
  const series = trials.map((each) => ({ ...each, x: [place(each)], y: [each.best.value] }));
  return chart(`${sweep.metric} by ${key.replace(/^params\./, "")}`, series, { dots: true, labels, logX: !few && kind.includes("log"), xName: key });
}

function sweepPage(sweep) {
  const { trials, metric } = sweep, keys = keysOf(trials, "params"), repeated = trials.some((each) => each.repeat);
  // The best is orange, and the rest fade from blue to grey with their rank.
  trials.forEach((each, at) => (each.colour = at ? `hsl(220 ${85 - (75 * at) / trials.length}% ${52 + (16 * at) / trials.length}%)` : PALETTE[1]));
  const counts = Object.entries(trials.reduce((all, each) => ({ ...all, [each.state]: (all[each.state] ?? 0) + 1 }), {}));
  const best = sweep.has_best ? `Best: ${sweep.best_text}.` : "";
  const further = keysOf(trials, "metrics"), repeatedKeys = keysOf(trials, "repeated"), short = (key) => key.replace(/^params\./, "");
  const means = (found) => (repeated ? [found.std === null ? found.mean : { value: found.mean, shown: `${text(found.mean)} ± ${Number(found.std.toPrecision(2))}` }] : []);
  const shares = Object.entries(sweep.importance ?? {}).map(([key, share]) => [short(key), { value: share, shown: `${Math.round(100 * share)}%` }]);
  const header = ["rank", "trial", "state", ...(repeated ? ["mean"] : []), metric, "at step", "steps",
    ...further.flatMap((key) => (repeated ? [`mean ${key}`, key] : [key])), ...[...keys, ...repeatedKeys].map(short)];
  return [
    h("p", {}, `Sweep ${sweep.state} after ${clock(sweep.seconds)}: ${counts.map(([name, count]) => `${count} ${name}`).join(", ")}. ${best}`),
    sweep.error && h("pre", { className: "card" }, sweep.error),
    table(header, trials.map((each, at) =>
      [at + 1, named(each), state(each), ...(repeated ? [each.mean === null ? null : { value: each.mean, shown: each.mean_text }] : []), each.best?.value, each.best?.step, each.step,
        ...further.flatMap((key) => [...means(each.metrics[key]), each.metrics[key].value]),
        ...keys.map((key) => own(each.params, key)), ...repeatedKeys.map((key) => own(each.repeated, key))])),
    section("Importance", shares.length > 0 && table(["parameter", "share"], shares)),
    section("Score against each parameter", keys.length > 0 && grid(keys.map((key) => scatter(sweep, key)))),
    curves(trials, metric),
  ];
}
