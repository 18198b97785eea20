// A table that sorts and scrolls, and is changed in place.

const PAGE_ROWS = 200;

// A column is {key, title, value(row), show(row, digits), facts(row)}; only `key` and `value` are needed.
// A cell is made again when its value, or else its `facts`, change. A row has an `id`.
class Table {
  // With `sortKey`, the order is kept in the address under that key.
  constructor({ label, sortKey = null, empty = "" }) {
    this.sortKey = sortKey;
    this.ownOrder = "";
    this.limit = PAGE_ROWS;
    this.head = h("tr");
    this.body = h("tbody");
    this.more = h("button", { className: "more", onclick: () => this.showMore() });
    this.empty = h("p", { className: "faint empty" }, empty);
    const table = h("table", { ariaLabel: label }, h("thead", {}, this.head), this.body);
    this.element = h("div", { className: "card scroll", tabIndex: 0 }, table, this.empty, this.more);
    this.heads = new Parts((key) => this.makeHead(key));
    this.lines = new Parts(() => ({ element: h("tr"), cells: new Parts(() => h("td")) }));
  }

  get order() {
    return this.sortKey ? address.get(this.sortKey) : this.ownOrder;
  }

  show(columns, rows) {
    Object.assign(this, { columns, rows });
    const keys = columns.map((column) => column.key);
    const heads = this.heads.of(keys);
    const digits = columns.map((column) => digitsFor(rows.map(column.value)));
    const numeric = columns.map(
      (column) => !column.isText && rows.some((row) => typeof column.value(row) === "number"),
    );
    columns.forEach((column, at) => this.showHead(heads[at], column, numeric[at]));
    arrange(this.head, heads);
    this.sorted = this.inOrder(rows);
    const shown = this.sorted.slice(0, this.limit);
    const lines = this.lines.of(shown.map((row) => row.id));
    shown.forEach((row, place) => {
      const cells = lines[place].cells.of(keys);
      columns.forEach((column, at) => this.showCell(cells[at], column, row, digits[at], numeric[at]));
      arrange(lines[place].element, cells);
    });
    arrange(
      this.body,
      lines.map((line) => line.element),
    );
    this.empty.hidden = rows.length > 0;
    this.more.hidden = shown.length === rows.length;
    setText(this.more, `Show more (${shown.length} of ${rows.length})`);
  }

  makeHead(key) {
    return h("th", { scope: "col" }, h("button", { onclick: () => this.sortBy(key) }));
  }

  showHead(head, column, isNumeric) {
    const button = head.firstChild;
    setText(button, column.title ?? column.key);
    button.hidden = column.title === "";
    head.className = `${column.className ?? ""} ${isNumeric ? "number" : ""}`;
    head.ariaSort = { [`+${column.key}`]: "ascending", [`-${column.key}`]: "descending" }[this.order] ?? null;
  }

  showCell(cell, column, row, digits, isNumeric) {
    const value = column.value(row);
    cell.className = `${column.className ?? ""} ${isNumeric ? "number" : ""}`;
    if (column.update) return column.update(cell, row);
    fill(cell, [column.facts ? column.facts(row) : value, digits], () => {
      cell.title = column.show ? "" : exact(value ?? "");
      return column.show ? column.show(row, digits) : text(value, digits);
    });
  }

  sortBy(key) {
    // A third click brings back the order that it had at first.
    const order = { [`+${key}`]: `-${key}`, [`-${key}`]: "" }[this.order] ?? `+${key}`;
    if (this.sortKey) address.set({ [this.sortKey]: order });
    else this.ownOrder = order;
    this.show(this.columns, this.rows);
  }

  // Empty cells stay last in either order.
  inOrder(rows) {
    const column = this.columns.find((each) => each.key === this.order.slice(1));
    if (!column) return rows;
    const sign = this.order[0] === "-" ? -1 : 1;
    const isEmpty = (value) => value === null || value === undefined || value === "NaN" || Number.isNaN(value);
    return [...rows].sort((first, second) => {
      const [a, b] = [column.value(first), column.value(second)];
      if (isEmpty(a) || isEmpty(b)) return isEmpty(a) - isEmpty(b);
      return sign * (typeof a === "number" && typeof b === "number" ? a - b : NATURALLY.compare(text(a), text(b)));
    });
  }

  showMore() {
    this.limit += PAGE_ROWS;
    this.show(this.columns, this.rows);
  }
}

// The runs that are ticked are in the address, under `run`.
function tickColumn(colours, canTick = () => true) {
  const toggle = (id, isOn) => {
    const others = address.all("run").filter((each) => each !== id);
    address.set({ run: isOn ? [...others, id] : others });
  };
  const ticked = new Set(address.all("run"));
  return {
    key: "tick",
    title: "",
    className: "tick",
    value: () => null,
    update(cell, row) {
      fill(
        cell,
        canTick(row),
        () => canTick(row) && h("input", { type: "checkbox", ariaLabel: `Overlay ${row.title}` }),
      );
      const box = cell.firstChild;
      if (!box) return;
      box.onchange = () => toggle(row.id, box.checked);
      box.checked = ticked.has(row.id);
      box.style.accentColor = colours.of(row.id) ?? "";
    },
  };
}

// A setting that is null has been set so, unlike one that a run lacks.
function settingColumn(key, settingsOf) {
  const value = (row) => (own(settingsOf(row), key) === null ? "null" : own(settingsOf(row), key));
  return { key: `setting ${key}`, title: withoutParams(key), className: "setting", value };
}

function linkColumn(key, labels, pathOf) {
  return {
    key,
    className: "name",
    value: (row) => row.title,
    facts: (row) => labels.get(row.title),
    show: (row) => h("a", { href: address.of(pathOf(row)), title: row.title }, labels.get(row.title)),
  };
}

// Words to find in a row's text, and conditions such as lr<0.01 on its values.
function searchFor(typed, textOf, valueOf) {
  const compare = {
    "<=": (a, b) => a <= b,
    ">=": (a, b) => a >= b,
    "!=": (a, b) => a !== b,
    "<": (a, b) => a < b,
    ">": (a, b) => a > b,
  };
  const terms = typed
    .replace(/\s*(<=|>=|!=|==?|<|>)\s*/g, "$1")
    .split(/\s+/)
    .filter(Boolean);
  const tests = terms.map((term) => {
    const [, key, sign, word] = term.match(/^([^<>=!]+)(<=|>=|!=|==?|<|>)(.+)$/) ?? [];
    const test = compare[sign] ?? ((a, b) => a === b);
    return (row) => {
      const value = key && valueOf(row, key);
      const isInText = textOf(row).toLowerCase().includes(term.toLowerCase());
      if (value === undefined || value === null) return isInText;
      // A name may look like a condition, as lr=0.01_wide does.
      if (typeof value === "number" && Number.isNaN(Number(word))) return isInText;
      if (typeof value !== "number")
        return test(NATURALLY.compare(exact(value), word), 0) || (sign === "=" && isInText);
      // What is typed is what the table shows, which is rounded.
      const isRounded = sign.includes("=") && Number(text(value)) === Number(word);
      return test(isRounded ? Number(word) : value, Number(word));
    };
  });
  return (row) => tests.every((test) => test(row));
}

// A search box and a choice of state, both kept in the address.
class Filter {
  constructor(placeholder) {
    this.search = h("input", { type: "search", placeholder, ariaLabel: "Search", className: "wide" });
    this.state = h("select", { ariaLabel: "State" });
    this.count = h("span", { className: "faint" });
    this.untick = h("button", { onclick: () => address.set({ run: [] }) });
    this.element = h("div", { className: "toolbar" }, this.search, this.state, this.count, this.untick);
    this.showSearch = bind(this.search, "find");
    bind(this.state, "state");
  }

  apply(rows, noun, textOf, valueOf) {
    const state = address.get("state");
    const states = [...new Set([...rows.map((row) => row.state), state].filter(Boolean))].sort();
    this.showSearch();
    setOptions(this.state, [["", "any state"], ...states.map((each) => [each, each])], state);
    const chosen = rows
      .filter((row) => !state || row.state === state)
      .filter(searchFor(address.get("find"), textOf, valueOf));
    setText(this.count, (chosen.length < rows.length ? `${chosen.length} of ` : "") + plural(rows.length, noun));
    const ticked = address.all("run").length;
    setText(this.untick, `Untick ${ticked}`);
    this.untick.hidden = !ticked;
    return chosen;
  }
}
