// The Log tab: one attempt's and rank's output. It follows the end, and goes back to the start on request.

const FEW_CHARACTERS = 4000;
const MOST_PIECES = 2000;

class LogTab {
  constructor() {
    this.attempt = h("select", { ariaLabel: "Attempt" });
    this.writer = h("select", { ariaLabel: "Rank" });
    bind(this.attempt, "attempt");
    bind(this.writer, "of");
    this.earlier = h("button", { onclick: () => app.attempt(() => this.loadEarlier()) }, "Show earlier lines");
    this.download = h(
      "button",
      { onclick: () => app.attempt(() => app.source.download(this.log.path, `log/${this.log.name}`)) },
      "Download",
    );
    this.text = h("pre", { id: "log", className: "card", tabIndex: 0 });
    this.text.onscroll = () => this.noteScroll();
    this.empty = h("p", { className: "faint" }, "Nothing has been written yet.");
    this.toolbar = h("div", { className: "toolbar" }, this.attempt, this.writer, this.earlier, this.download);
    this.element = h("div", {}, this.toolbar, this.empty, this.text);
  }

  // The latest attempt, unless the address names another.
  choice(path) {
    const names = app.source.facts(path)?.logs ?? [];
    const attempts = [...new Set(names.map((name) => name.split("/")[0]))];
    const attempt = attempts.includes(address.get("attempt")) ? address.get("attempt") : attempts.at(-1);
    const writers = names.filter((name) => name.startsWith(`${attempt}/`)).map((name) => name.split("/")[1]);
    const writer = writers.includes(address.get("of")) ? address.get("of") : writers[0];
    return { attempts, attempt, writers, writer, name: writer ? `${attempt}/${writer}` : attempt };
  }

  async load([{ path }]) {
    const { name } = this.choice(path);
    if (!name) return;
    if (name !== this.log?.name) return this.open(path, name);
    let lines;
    do {
      lines = await app.source.log(path, name, this.log.end);
      this.append(lines);
    } while (lines.is_full);
  }

  async open(path, name) {
    const lines = await app.source.log(path, name);
    this.log = { path, name, first: lines.part };
    this.text.replaceChildren();
    this.append(lines);
    if (lines.text.length < FEW_CHARACTERS) await this.loadEarlier();
    this.top = null;
  }

  append({ part, offset, is_full: isFull, text }) {
    this.log.end = isFull ? { part: part + 1, offset: 0 } : { part, offset };
    if (!text) return;
    this.text.append(text);
    if (this.text.childNodes.length > MOST_PIECES) this.text.normalize();
    this.keepPlace();
  }

  // `top` is null while it follows the end.
  noteScroll() {
    const { scrollHeight, scrollTop, clientHeight } = this.text;
    if (clientHeight) this.top = scrollHeight - scrollTop - clientHeight < 24 ? null : scrollTop;
  }

  // An element forgets where it was scrolled to while it is off the page.
  keepPlace() {
    if (this.top === null) this.text.scrollTop = this.text.scrollHeight;
    else if (!this.text.scrollTop) this.text.scrollTop = this.top;
  }

  async loadEarlier() {
    const { log } = this;
    if (!log.first || log.isGoingBack) return;
    log.isGoingBack = true;
    try {
      const lines = await app.source.log(log.path, log.name, { part: log.first - 1 });
      if (log !== this.log) return;
      const below = this.text.scrollHeight - this.text.scrollTop;
      log.first = lines.part;
      this.text.prepend(lines.text);
      this.text.scrollTop = this.text.scrollHeight - below;
      this.noteScroll();
      this.earlier.hidden = !log.first;
    } finally {
      log.isGoingBack = false;
    }
  }

  show([{ path }]) {
    const { attempts, attempt, writers, writer, name } = this.choice(path);
    setOptions(
      this.attempt,
      attempts.map((each) => [each, each === "job" ? "the job's own output" : `attempt ${each}`]),
      attempt,
    );
    setOptions(
      this.writer,
      writers.map((each) => [each, each.replace("rank-", "rank ").replace("watchdog-", "watchdog of rank ")]),
      writer,
    );
    this.writer.hidden = !writers.length;
    this.toolbar.hidden = !name;
    this.empty.hidden = Boolean(name);
    this.earlier.hidden = !this.log?.first;
    this.download.disabled = name !== this.log?.name;
    this.keepPlace();
  }
}
