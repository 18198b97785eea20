// The tabs under a run, or under the runs that are overlaid, and the legend that hides some of them.

// A tab has an `element`, `load(runs)`, which fetches, and `show(runs)`, which draws what has been fetched.
const TABS = { charts: ChartsTab, media: MediaTab, system: SystemTab, config: ConfigTab, checkpoints: CheckpointsTab };
const MOST_IN_THE_LEGEND = 30;

class Panel {
  constructor(kinds = TABS) {
    this.kinds = kinds;
    this.tabs = new Map();
    this.links = new Parts((name) => h("a", {}, name[0].toUpperCase() + name.slice(1)));
    this.bar = h("nav", { className: "tabs", ariaLabel: "Tabs" });
    this.entries = new Parts((path) => h("button", { onclick: () => this.toggle(path) }));
    this.rest = h("span", { className: "faint" });
    this.legend = h("div", { className: "legend", role: "group", ariaLabel: "Legend" });
    this.body = h("div");
    this.element = h("div", { className: "panel" }, this.bar, this.legend, this.body);
    this.names = Object.keys(kinds);
  }

  get name() {
    return this.names.includes(address.get("tab")) ? address.get("tab") : this.names[0];
  }

  get tab() {
    if (!this.tabs.has(this.name)) this.tabs.set(this.name, new this.kinds[this.name]());
    return this.tabs.get(this.name);
  }

  // A run is {path, label, colour, metric, restarts}.
  async load(runs) {
    await this.tab.load?.(this.visible(runs));
  }

  show(runs) {
    const links = this.links.of(this.names);
    this.names.forEach((name, at) => {
      links[at].href = address.with({ tab: at ? name : "", key: "" });
      links[at].ariaCurrent = name === this.name ? "page" : null;
    });
    arrange(this.bar, links);
    this.showLegend(runs);
    arrange(this.body, [this.tab.element]);
    this.tab.show(this.visible(runs));
  }

  visible(runs) {
    const hidden = address.all("hide");
    return runs.length > 1 ? runs.filter((run) => !hidden.includes(run.path)) : runs;
  }

  showLegend(runs) {
    const listed = runs.length > 1 && !this.tab.hasNoLegend ? runs.slice(0, MOST_IN_THE_LEGEND) : [];
    const entries = this.entries.of(listed.map((run) => run.path));
    const hidden = address.all("hide");
    listed.forEach((run, at) => {
      fill(entries[at], [run.label, run.colour], () => [swatch(run.colour), run.label]);
      Object.assign(entries[at], { title: run.title, ariaPressed: String(!hidden.includes(run.path)) });
    });
    setText(this.rest, `and ${runs.length - listed.length} more`);
    arrange(this.legend, listed.length && listed.length < runs.length ? [...entries, this.rest] : entries);
  }

  toggle(path) {
    const hidden = address.all("hide");
    address.set({ hide: hidden.includes(path) ? hidden.filter((each) => each !== path) : [...hidden, path] });
  }

  close() {
    for (const tab of this.tabs.values()) tab.close?.();
  }
}
