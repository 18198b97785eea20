// Showing the view that the address names, and keeping it fresh.
//
// `source` is where the data comes from: the page itself for a report, or a server. Its `learn…` and `follow` methods
// fetch, and the others answer at once from what has been fetched.

const POLL_MILLISECONDS = 2000;
const VIEWS_KEPT = 5; // so that Back finds a view as it was left

const app = {
  views: new Map(),
  notice: h("p", { role: "alert", className: "notice" }),
  main: h("main"),

  start(source, header) {
    this.source = source;
    document.body.append(...present([header, this.notice, this.main]));
    history.scrollRestoration = "manual";
    addEventListener("hashchange", () => this.navigate());
    addEventListener("resize", () => this.show());
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.show());
    document.addEventListener("visibilitychange", () => this.refresh());
    if (source.isLive) setInterval(() => this.refresh(), POLL_MILLISECONDS);
    this.navigate();
  },

  navigate() {
    const path = address.path ?? this.source.home;
    if (this.view && this.path === path) return this.changed();
    if (this.view) this.leave(this.view);
    this.path = path;
    this.view = this.views.get(path) ?? (path === null ? new RunsView() : new SubjectView(path));
    this.views.delete(path);
    this.views.set(path, this.view);
    if (this.views.size > VIEWS_KEPT) {
      const [[oldest, view]] = this.views;
      view.close();
      this.views.delete(oldest);
    }
    this.main.replaceChildren(this.view.element);
    this.say("");
    this.show();
    for (const [element, left, top] of this.view.scrolled ?? [[window, 0, 0]]) element.scrollTo(left, top);
    this.refresh();
  },

  leave(view) {
    const inner = [...view.element.querySelectorAll(".scroll")].map((each) => [each, each.scrollLeft, each.scrollTop]);
    view.scrolled = [...inner, [window, scrollX, scrollY]];
    for (const tip of view.element.querySelectorAll(".tip")) tip.hidden = true;
  },

  show() {
    // The address changes a moment before the view does.
    if ((address.path ?? this.source.home) !== this.path) return;
    this.view.address = location.hash || "#/";
    this.view.show();
    document.title = `${this.view.title} · runner`;
  },

  // The reader has changed something: show it at once, and fetch what it needs.
  changed() {
    if (this.isChanging) return;
    this.isChanging = true;
    queueMicrotask(() => {
      this.isChanging = false;
      this.show();
      this.view.isStale = true;
      this.refresh();
    });
  },

  // A view has one request under way at a time, and a slow one holds up no other view.
  async refresh() {
    const view = this.view;
    if (document.hidden || view.isLoading || this.isClosed) return;
    Object.assign(view, { isLoading: true, isStale: false });
    try {
      await view.load();
      if (this.isAboutTheServer && view === this.view) this.say("");
    } catch (error) {
      if (!(error instanceof Problem)) throw error;
      if (view === this.view) this.say(error.message, true);
    } finally {
      view.isLoading = false;
    }
    if (view !== this.view || this.isClosed) return;
    this.show();
    if (view.isStale) this.refresh();
  },

  // For what the reader asks for. A refusal stays on the page until the next such act, or the next view.
  async attempt(act) {
    const view = this.view;
    this.say("");
    try {
      await act();
    } catch (error) {
      if (!(error instanceof Problem)) throw error;
      this.say(view === this.view ? error.message : `${view.title}: ${error.message}`, !error.status);
    }
  },

  say(message, isAboutTheServer = false) {
    setText(this.notice, message);
    this.isAboutTheServer = isAboutTheServer;
  },
};

// What the server refused, with its status, or that it did not answer.
class Problem extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

// As a curve is sent, values that are not finite are text, and it has means only if it was thinned.
function decoded(curve) {
  const value = curve.value.map(Number);
  const time = curve.time?.map((seconds) => (seconds === "NaN" ? -Infinity : seconds)); // of an earlier release's rows
  return { ...curve, value, time, mean: curve.mean?.map(Number) ?? [...value], isThinned: Boolean(curve.mean) };
}
