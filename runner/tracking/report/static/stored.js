// The source of a report: all its data is in the page.

function storedSource({ title, runs, sweep }) {
  const byName = new Map(runs.map((run) => [run.name, run]));
  const rows = new Map(runs.map((run) => [run.name, { ...run.row, name: run.name, title: run.name }]));
  const trials = new Map((sweep?.trials ?? []).map((trial) => [`${sweep.name}/${trial.name}`, trial]));
  const histories = new Map();
  const nothing = async () => {};

  function facts(path) {
    if (path === sweep?.name) {
      const entries = sweep.trials.map((trial) => [`trial ${trial.name}`, trial]);
      return {
        ...sweep,
        ...Object.fromEntries(entries),
        title,
        order: sweep.trials.map((trial) => trial.name),
        reason: sweep.error ?? sweep.reason,
      };
    }
    const [run, trial] = [byName.get(path), trials.get(path)];
    if (!trial) return run ? { ...run, title: path, reason: run.error ?? run.reason } : null;
    return {
      kind: "job",
      ...run,
      title: trial.name,
      state: trial.state,
      reason: trial.error,
      sweep: { name: sweep.name, title },
    };
  }

  function history(path) {
    if (!histories.has(path)) {
      const { index, curves } = byName.get(path) ?? { index: { curves: [], once: {}, media: {} }, curves: {} };
      histories.set(path, {
        index,
        curves: new Map(Object.entries(curves).map(([key, curve]) => [key, decoded(curve)])),
        details: new Map(),
      });
    }
    return histories.get(path);
  }

  return {
    title,
    home: sweep?.name ?? (runs.length === 1 ? runs[0].name : null),
    hasTable: !sweep && runs.length > 1,
    tabs: {},
    when: (created) => new Date(created).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }),
    learnRuns: nothing,
    learn: nothing,
    learnUsage: nothing,
    learnCheckpoints: nothing,
    follow: nothing,
    runs: () => rows,
    facts,
    history,
    checkpoints: (path) => byName.get(path)?.checkpoints ?? [],
    usage: (path) => byName.get(path)?.usage,
    diff: async (path) => byName.get(byName.get(path).diff_of ?? path).diff,
    medium: async (path, key, at) => byName.get(path).media[key][at],
    file: async (path, entry) => entry.source,
  };
}

const stored = storedSource(JSON.parse(document.getElementById("data").textContent));
if (stored.hasTable && !location.hash) history.replaceState(null, "", address.with({ run: [...stored.runs().keys()] }));
app.start(stored);
