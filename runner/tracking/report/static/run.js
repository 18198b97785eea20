// The page of one run, sweep, trial or job: its heading, its buttons, and what lies under them.

function fact(name, value) {
  return (value || value === 0) && h("div", {}, h("dt", {}, name), h("dd", {}, value));
}

class SubjectView {
  // It never shows or acts on anything but `path`.
  constructor(path) {
    this.path = path;
    this.crumbs = h("nav", { className: "crumbs", ariaLabel: "Where this is" });
    this.heading = h("h1");
    this.state = h("span", { id: "state" });
    this.stop = h("button", { onclick: () => this.act("stop") }, "Stop");
    this.force = h("button", { onclick: () => this.act("stop", { force: true }) }, "Stop without saving");
    this.resume = h("button", { onclick: () => this.act("resume") }, "Resume");
    this.downloads = h("span", { className: "actions" });
    this.facts = h("dl", { className: "facts" });
    this.reason = h("pre", { id: "reason", className: "card" });
    this.content = h("div");
    const actions = h(
      "div",
      { className: "actions" },
      this.downloads,
      h("span", { className: "actions" }, this.force, this.stop, this.resume),
    );
    this.found = h(
      "div",
      {},
      this.crumbs,
      h("div", { className: "title" }, this.heading, this.state, actions),
      this.facts,
      this.reason,
      this.content,
    );
    this.missing = h(
      "div",
      {},
      h("h1", {}, "Not found"),
      h("p", {}, `There is no run “${path}”. It may have been deleted or renamed.`),
      h("a", { href: address.of(null) }, "Back to all runs"),
    );
    this.element = h("div");
  }

  get title() {
    return app.source.facts(this.path)?.title ?? this.path;
  }

  async load() {
    const acted = this.acted;
    await app.source.learn([this]);
    // Only an answer that was asked for after the act can tell its result.
    if (acted?.isDone && acted === this.acted) this.acted = null;
    const facts = app.source.facts(this.path);
    if (facts) await this.bodyFor(facts).load(facts);
  }

  show() {
    const facts = app.source.facts(this.path);
    arrange(this.element, facts ? [this.found] : facts === null ? [this.missing] : []);
    if (!facts) return;
    const state = this.acted?.state ?? facts.state;
    const crumbs = [app.source.hasTable && [null, "Runs"], facts.sweep && [facts.sweep.name, facts.sweep.title]].filter(
      Boolean,
    );
    const links = crumbs.map(([path, title]) => [app.views.get(path)?.address ?? address.of(path), title]); // as it was left
    fill(this.crumbs, links, () => links.map(([href, title]) => h("a", { href }, title)));
    setText(this.heading, facts.title);
    fill(this.state, state, () => badge(state));
    this.stop.hidden = this.resume.hidden = !app.source.act || Boolean(facts.sweep);
    this.force.hidden = this.stop.hidden || facts.state !== "stopping" || !facts.stuck;
    this.stop.disabled = Boolean(this.acted) || !["pending", "running"].includes(state);
    this.resume.disabled = Boolean(this.acted) || !["stopped", "failed"].includes(state);
    setText(this.reason, facts.reason ?? "");
    this.reason.className = `card ${facts.state}`;
    const body = this.bodyFor(facts);
    fill(this.downloads, facts.kind, () =>
      body.downloads(facts).map(([label, what]) => downloadButton(label, this.path, what)),
    );
    const pairs = [
      ...body.summary(facts),
      ["owner", facts.owner],
      ["created", facts.created && app.source.when(facts.created)],
    ];
    fill(this.facts, pairs, () => pairs.map((pair) => fact(...pair)));
    arrange(this.content, [body.element]);
    body.show(facts);
  }

  // A job becomes a run or a sweep once it has a directory, and another may take a deleted one's name.
  bodyFor(facts) {
    const identity = `${facts.kind} ${facts.identity}`;
    if (identity !== this.identity) {
      this.body?.close();
      this.body = facts.kind === "sweep" ? new SweepBody(this.path) : new RunBody(this.path);
      this.identity = identity;
    }
    return this.body;
  }

  async act(verb, query) {
    if (this.acted) return;
    const acted = (this.acted = { state: verb === "stop" ? "stopping" : "pending" });
    this.show();
    await app.attempt(() => app.source.act(this.path, verb, query));
    acted.isDone = true;
    app.changed();
  }

  close() {
    this.body?.close();
  }
}

class RunBody {
  constructor(path) {
    this.path = path;
    this.panel = new Panel({ ...TABS, ...app.source.tabs });
    this.scores = new Table({ label: "Scores" });
    this.scoreSection = section("Scores", this.scores.element);
    this.failures = h("div");
    this.items = new Parts(() => h("details", { className: "failure" }));
    this.element = h("div", {}, this.failures, this.scoreSection, this.panel.element);
  }

  runs(facts) {
    return [
      { path: this.path, label: facts.title, colour: PALETTE[0], metric: facts.metric, restarts: facts.restarts },
    ];
  }

  // A job that trains nothing has only its log.
  chooseTabs(facts) {
    this.panel.names = Object.keys(facts.kind === "run" ? this.panel.kinds : app.source.tabs);
  }

  async load(facts) {
    this.chooseTabs(facts);
    await this.panel.load(this.runs(facts));
  }

  downloads(facts) {
    return facts.kind === "run" ? [["Metrics as CSV", "metrics"]] : [];
  }

  summary(facts) {
    if (facts.kind !== "run") return [];
    const { best, time, parent } = facts;
    const done =
      facts.state === "finished" ? "" : ` (${Math.floor(100 * facts.progress)}% of ${facts.config["train.length"]})`;
    return [
      ["step", `${facts.step}${done}`],
      [`best ${best?.metric}`, best && `${text(best.value, 5)} at step ${best.step}`],
      ["time", time && duration(time.seconds)],
      ["time left", !facts.stuck && facts.seconds_left && `about ${duration(facts.seconds_left)}`],
      ["attempts", facts.attempts > 1 && facts.attempts],
      ["fork of", parent && `${parent.name} at step ${parent.step}`],
    ];
  }

  show(facts) {
    this.chooseTabs(facts);
    const scores = Object.entries(facts.scores ?? {}).map(([id, value]) => ({ id, value }));
    this.scoreSection.hidden = !scores.length;
    this.scores.show(
      [
        { key: "metric", value: (row) => row.id },
        { key: "value", value: (row) => row.value, show: (row) => text(row.value, 6) },
      ],
      scores,
    );
    this.showFailures(facts);
    this.panel.show(this.runs(facts));
  }

  // Those that the run has gone on from. One that ended it is its reason.
  showFailures(facts) {
    const isTheReason = (each) => facts.reason?.includes(each.message) && facts.reason.includes(each.detail.trim());
    const failures = (facts.failures ?? []).filter((each) => !isTheReason(each)).slice(-5);
    const items = this.items.of(failures.map((each) => each.attempt));
    failures.forEach((each, at) =>
      fill(items[at], each, () => [
        h("summary", {}, `Attempt ${each.attempt} ended: ${each.message.split("\n")[0]}`),
        h("pre", { className: "card" }, [each.message, each.detail].join("\n")),
      ]),
    );
    arrange(this.failures, items);
  }

  close() {
    this.panel.close();
  }
}
