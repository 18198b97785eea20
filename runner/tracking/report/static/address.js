// The address after the #, which holds all that says what is shown: #/ for the table, and #/run/NAME for the rest.

const address = {
  // The run, sweep or job that it names, or null for the table.
  get path() {
    const place = location.hash.slice(1).split("?")[0];
    if (place === "" || place === "/") return null;
    // Earlier releases linked to #NAME.
    const encoded = place.startsWith("/run/") ? place.slice("/run/".length) : place;
    try {
      return decodeURIComponent(encoded);
    } catch {
      return encoded;
    }
  },

  get query() {
    const mark = location.hash.indexOf("?");
    return new URLSearchParams(mark < 0 ? "" : location.hash.slice(mark + 1));
  },

  get(key, otherwise = "") {
    return this.query.get(key) ?? otherwise;
  },

  all(key) {
    return this.query.getAll(key);
  },

  of(path) {
    return path === null ? "#/" : `#/run/${path.split("/").map(encodeURIComponent).join("/")}`;
  },

  // This address with other values. A list repeats its key, and an empty value removes it.
  with(changes) {
    const query = this.query;
    for (const [key, value] of Object.entries(changes)) {
      query.delete(key);
      for (const each of [value].flat()) if (each || each === 0) query.append(key, each);
    }
    return this.of(this.path) + (String(query) && `?${query}`);
  },

  // For what Back should not step through, such as each letter of a search.
  set(changes) {
    history.replaceState(null, "", this.with(changes));
    app.changed();
  },
};

// Keeps an input and a key of the address the same. Returns a function that shows the address's value.
function bind(input, key, otherwise = "") {
  input.oninput = () => address.set({ [key]: input.value === otherwise ? "" : input.value });
  return () => {
    const value = address.get(key, otherwise);
    if (input.value !== value) input.value = value;
  };
}
