// The source of the live page: it asks the server for what has changed, and keeps the rest.

const PATIENCE_MILLISECONDS = 60000; // the first look at a long history takes a while
const RUNS_IN_A_REQUEST = 50;

async function request(url, { token, method = "GET", body, as = "json" } = {}) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  let response;
  try {
    response = await fetch(url, {
      method,
      headers,
      body: body && JSON.stringify(body),
      signal: AbortSignal.timeout(PATIENCE_MILLISECONDS),
    });
    if (response.ok) return await response[as]();
  } catch {
    throw new Problem("The server does not answer. What you see may be out of date.");
  }
  // A proxy in front of a server that is down answers with a page of its own.
  const refusal = await response.json().catch(() => null);
  if (refusal?.error_desc) throw new Problem(refusal.error_desc, response.status);
  throw new Problem(
    `The server does not answer as it should (HTTP ${response.status}). What you see may be out of date.`,
  );
}

// A copy of one of the server's ledgers. `values` is undefined at first, and null once the server has no such thing.
class Mirror {
  async update(ask) {
    // Two at once could be answered out of order.
    const earlier = this.updating;
    const current = (this.updating = (async () => {
      await earlier?.catch(() => {});
      await this.fetch(ask);
    })());
    await current;
  }

  async fetch(ask) {
    let news;
    try {
      news = await ask(this.cursor);
    } catch (error) {
      if (error.status !== 404) throw error;
      return Object.assign(this, { values: null, cursor: null });
    }
    const values = Object.assign(Object.create(null), news.whole ? {} : this.values, news.changed);
    for (const name of news.gone) delete values[name];
    Object.assign(this, { values, cursor: news.cursor });
  }
}

class ServerSource {
  constructor(session, onLoggedOut) {
    Object.assign(this, { session, onLoggedOut, title: "Runs", home: null, isLive: true, hasTable: true, when: age });
    this.tabs = this.sweepTabs = { log: LogTab };
    this.mirrors = new Map();
    this.histories = new Map();
  }

  async ask(route, query = {}, options = {}) {
    const given = Object.entries(query).filter(([, value]) => value !== null && value !== undefined);
    try {
      return await request(`api/v1/user/${this.session.user_id}/${route}?${new URLSearchParams(given)}`, {
        ...options,
        token: this.session.token,
      });
    } catch (error) {
      if (error.status === 401) this.onLoggedOut(error.message);
      throw error;
    }
  }

  mirror(route, run) {
    const key = `${route} ${run}`;
    if (!this.mirrors.has(key)) this.mirrors.set(key, new Mirror());
    return this.mirrors.get(key);
  }

  // A run that has `settled` is asked about only until its word for that changes.
  async learnOf(route, runs) {
    await Promise.all(
      runs.map(async ({ path, settled }) => {
        const mirror = this.mirror(route, path);
        if (settled && settled === mirror.settled) return;
        await mirror.update((cursor) => this.ask(`page/${route}`, { run: path, cursor }));
        mirror.settled = settled;
      }),
    );
  }

  async learnRuns() {
    await this.learnOf("runs", [{ path: null }]);
    this.rows = new Map(Object.entries(this.mirror("runs", null).values));
  }

  runs() {
    return this.rows;
  }

  learn(runs) {
    return this.learnOf("facts", runs);
  }

  facts(path) {
    return this.mirror("facts", path).values;
  }

  learnUsage(runs) {
    return this.learnOf("usage", runs);
  }

  usage(path) {
    return this.mirror("usage", path).values;
  }

  learnCheckpoints(runs) {
    return this.learnOf("checkpoints", runs);
  }

  checkpoints(path) {
    return Object.values(this.mirror("checkpoints", path).values ?? {});
  }

  history(path) {
    if (!this.histories.has(path)) this.histories.set(path, { index: null, curves: new Map(), details: new Map() });
    return this.histories.get(path);
  }

  // Brings these keys' curves up to date. `spanOf(run, key)` gives the steps of one that is zoomed in on.
  async follow(runs, keys, spanOf = () => null) {
    const most = runs.length > 50 ? 100 : runs.length > 12 ? 400 : 1200;
    const wanted = runs.map((run) => this.wantedOf(run, keys, spanOf, most)).filter(Boolean);
    for (let first = 0; first < wanted.length; first += RUNS_IN_A_REQUEST) {
      const asked = wanted.slice(first, first + RUNS_IN_A_REQUEST);
      const answers = await this.ask("page/histories", {}, { method: "POST", body: { runs: asked, most } });
      asked.forEach((each, at) => answers[at] && this.take(each, answers[at], most));
    }
  }

  wantedOf(run, keys, spanOf, most) {
    const history = this.history(run.path);
    const isSettled = run.settled && run.settled === history.settled;
    const [curves, spans] = [[], []];
    for (const key of keys) {
      const curve = history.curves.get(key);
      // One that has grown long, or was thinned for a fuller chart, is fetched whole again.
      const isUsable = curve && curve.step.length < 2 * most && (!curve.isThinned || curve.most >= most);
      if (!isUsable || !isSettled) curves.push([key, isUsable ? curve.cursor : null]);
      const span = spanOf(run, key);
      if (span && history.details.get(key)?.cursor !== this.detailCursor(curve, span)) spans.push([key, span]);
    }
    if (isSettled && !curves.length && !spans.length) return null;
    return {
      run: run.path,
      settled: run.settled,
      index: history.index?.cursor,
      curves: Object.fromEntries(curves),
      spans: Object.fromEntries(spans),
    };
  }

  detailCursor(curve, span) {
    return `${curve.cursor.split(":")[0]} ${span}`;
  }

  take(asked, answer, most) {
    const history = this.history(asked.run);
    history.settled = asked.settled;
    history.index = { ...history.index, ...answer.index.changed, cursor: answer.index.cursor };
    for (const [key, sent] of Object.entries(answer.curves)) {
      const [curve, known] = [decoded(sent), history.curves.get(key)];
      if (curve.whole) {
        history.curves.set(key, { ...curve, most });
      } else if (known.cursor === asked.curves[key]) {
        // or else another view's request has brought it
        for (const name of ["step", "value", "mean", "time", "epoch"])
          known[name] = curve[name] && known[name]?.concat(curve[name]);
        Object.assign(known, { cursor: curve.cursor, isThinned: known.isThinned || curve.isThinned });
      }
    }
    for (const [key, sent] of Object.entries(answer.spans)) {
      history.details.set(key, {
        ...decoded(sent),
        cursor: this.detailCursor(history.curves.get(key), asked.spans[key]),
      });
    }
  }

  diff(path) {
    return this.ask("page/diff", { run: path });
  }

  medium(path, key, at) {
    return this.ask("page/medium", { run: path, key, at });
  }

  async file(path, entry) {
    return URL.createObjectURL(await this.ask("page/file", { run: path, name: entry.path }, { as: "blob" }));
  }

  log(path, name, { part, offset } = {}) {
    return this.ask("page/log", { run: path, name, part, offset });
  }

  act(path, verb, query) {
    return this.ask(`run/${encodeURIComponent(path)}/${verb}`, query, { method: "POST" });
  }

  async download(path, what) {
    const ticket = await this.ask("page/ticket", {}, { method: "POST", body: { run: path, what } });
    h("a", { href: `download/${ticket}`, download: "" }).click();
  }
}
