// The Media tab: pictures, video, text and histograms, each with a slider through its steps.

const PAGE_CARDS = 24;

class MediaCard {
  constructor(path, key) {
    Object.assign(this, { path, key, followsLatest: true });
    this.title = h("h3", { title: key });
    this.step = h("span", { className: "faint" });
    this.view = h("div", { className: "view" });
    this.caption = h("div", { className: "faint caption" });
    this.slider = h("input", { type: "range", min: 0, ariaLabel: "step", oninput: () => this.slide() });
    this.slider.onpointerdown = () => (this.isHeld = true);
    this.slider.onpointerup = this.slider.onpointercancel = () => (this.isHeld = false);
    const head = h("div", { className: "head" }, this.title, this.step);
    this.element = h("div", { className: "card media" }, head, this.view, this.caption, this.slider);
    this.observer = whenShown(this.element, () => this.load());
  }

  update(title, count, edition) {
    setText(this.title, title);
    this.edition = edition; // after a restart, the same place may hold another picture
    this.slider.hidden = count < 2;
    if (!this.isHeld) {
      this.slider.max = count - 1;
      if (this.followsLatest) this.slider.value = count - 1;
    }
    this.load();
  }

  slide() {
    this.followsLatest = this.slider.value === this.slider.max;
    this.load();
  }

  // One request at a time, so that a drag over a hundred steps does not ask for them all.
  async load() {
    const wanted = `${this.slider.value} ${this.edition}`;
    if (!this.element.isShown || this.isLoading || wanted === this.loaded) return;
    this.isLoading = true;
    try {
      await this.display(await app.source.medium(this.path, this.key, Number(this.slider.value)));
      this.loaded = wanted;
    } catch (error) {
      return setText(this.caption, error.message); // the next refresh tries again
    } finally {
      this.isLoading = false;
    }
    this.load();
  }

  async display(entry) {
    if (!entry.path) this.showValue(entry);
    else if (entry.path !== this.file) await this.showFile(entry);
    setText(this.step, `step ${entry.step}`);
    setText(this.caption, entry.caption ?? "");
  }

  async showFile(entry) {
    const source = await app.source.file(this.path, entry);
    let shown = h("p", { className: "faint" }, `There was no room for ${entry.path} in this page.`);
    if (source && /\.(mp4|webm|ogg)$/.test(entry.path)) {
      shown = h("video", { src: source, controls: true, loop: true, muted: true });
    } else if (source) {
      shown = h("img", { src: source, alt: entry.caption ?? this.key });
      await shown.decode().catch(() => {}); // so that the earlier one stays until this one can be seen
      shown.classList.toggle("coarse", shown.naturalWidth < 256);
    }
    this.release();
    Object.assign(this, { source, file: entry.path });
    this.view.replaceChildren(shown);
  }

  showValue(entry) {
    if (entry.type !== "histogram") {
      this.file = null;
      return fill(this.view, entry, () => h("pre", {}, entry.text));
    }
    this.plot ??= new Plot(this.key, () => this.plot.draw(...this.plot.wanted));
    this.file = null;
    arrange(this.view, [this.plot.element]);
    const { edges, counts } = entry;
    const bars = {
      type: "bar",
      x: counts.map((_, at) => (edges[at] + edges[at + 1]) / 2),
      y: counts,
      marker: { color: PALETTE[0] },
    };
    const digits = digitsFor(edges);
    this.plot.onTip = ({ points: [{ pointNumber: at }] }) =>
      `${counts[at]} from ${text(edges[at], digits)} to ${text(edges[at + 1], digits)}`;
    this.plot.draw(entry, () => ({
      traces: [bars],
      layout: { bargap: 0.05, hovermode: "x", xaxis: axis(), yaxis: axis() },
    }));
  }

  release() {
    if (this.source?.startsWith("blob:")) URL.revokeObjectURL(this.source);
    this.view.filledWith = null;
  }

  close() {
    this.observer.disconnect();
    this.plot?.close();
    this.release();
  }
}

class MediaTab {
  constructor() {
    const search = h("input", { type: "search", placeholder: "Find a key", ariaLabel: "Find a key" });
    this.showSearch = bind(search, "key");
    this.cards = new Parts((id) => new MediaCard(...JSON.parse(id)));
    this.limit = PAGE_CARDS;
    this.grid = h("div", { className: "grid" });
    this.more = h("button", { className: "more", onclick: () => this.showMore() });
    this.empty = h("p", { className: "faint" }, "There are no pictures, video, text or histograms to show.");
    this.element = h("div", {}, h("div", { className: "toolbar" }, search), this.empty, this.grid, this.more);
  }

  async load(runs) {
    await app.source.follow(runs, []);
  }

  show(runs) {
    this.showSearch();
    const counts = (run) => app.source.history(run.path).index?.media;
    const keys = keysOf(runs.map(counts)).filter((key) => key.toLowerCase().includes(address.get("key").toLowerCase()));
    const all = keys.sort().flatMap((key) => runs.filter((run) => own(counts(run), key)).map((run) => ({ run, key })));
    const shown = all.slice(0, this.limit);
    const cards = this.cards.of(shown.map(({ run, key }) => JSON.stringify([run.path, key])));
    arrange(
      this.grid,
      cards.map((card) => card.element),
    );
    shown.forEach(({ run, key }, at) => {
      const { edition } = app.source.history(run.path).index;
      cards[at].update(runs.length > 1 ? `${key} · ${run.label}` : key, own(counts(run), key), edition);
    });
    this.empty.hidden = all.length > 0 || !runs.every(counts);
    this.more.hidden = all.length === shown.length;
    setText(this.more, `Show more (${shown.length} of ${all.length})`);
  }

  showMore() {
    this.limit += PAGE_CARDS;
    app.changed();
  }

  close() {
    this.cards.close();
  }
}
