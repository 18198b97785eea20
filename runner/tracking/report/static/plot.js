// A Plotly chart in a card, in the page's colours.
//
// Plotly reads its text as markup. So titles, legends and tips are our own elements, and all else goes through `literal`.

function literal(words) {
  return words.replace(/[&<>%$]/g, (character) => `&#${character.charCodeAt(0)};`);
}

function themed(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(name).trim();
}

function axis(settings) {
  const line = themed("--line");
  return { gridcolor: line, linecolor: line, zeroline: false, automargin: true, exponentformat: "e", ...settings };
}

// Every tick is written out. Plotly's own would read 2 and 5 between the powers of ten.
function logAxis(values, settings) {
  const positive = values.filter((value) => value > 0 && Number.isFinite(value));
  const low = positive.reduce((least, value) => Math.min(least, value), Infinity);
  const high = positive.reduce((most, value) => Math.max(most, value), 0);
  return axis({ type: "log", minorloglabels: "complete", tickformat: high / low < 5 ? "" : "~g", ...settings });
}

// The keys whose charts have a log scale are in the address, under `log`.
function logToggle(key) {
  const toggle = h("input", { type: "checkbox" });
  toggle.onchange = () => {
    const others = address.all("log").filter((each) => each !== key);
    address.set({ log: toggle.checked ? [...others, key] : others });
  };
  return toggle;
}

// For marks at a chart's upper or lower edge, whatever its scale.
function edgeAxis() {
  return { overlaying: "y", range: [0, 1], fixedrange: true, visible: false };
}

class Plot {
  // `onShow` is called when it scrolls into view. Until then it is not drawn.
  constructor(title, onShow, ...controls) {
    this.title = h("h3", { title }, title);
    this.reset = h("button", { className: "small", hidden: true, onclick: () => this.unzoom() }, "Reset zoom");
    this.area = h("div", { className: "plot", role: "img", ariaLabel: title });
    this.tip = h("div", { className: "tip", hidden: true });
    this.note = h("div", { className: "faint note" });
    const head = h("div", { className: "head" }, this.title, this.reset, controls);
    this.element = h("div", { className: "card chart" }, head, this.area, this.note, this.tip);
    this.zooms = 0;
    this.area.onpointerleave = () => this.hideTip();
    this.area.addEventListener("pointerdown", () => this.holdStill(), true);
    this.observers = [whenShown(this.element, onShow), new ResizeObserver(() => this.resize())];
    this.observers[1].observe(this.area);
  }

  // Handlers that an owner may set.
  onTip() {}
  onPick() {}
  onZoom() {}
  onSelect() {}

  // `make` gives the traces and the layout. It is called only if `facts` differ from the last drawing's.
  draw(facts, make) {
    this.wanted = [facts, make];
    const signature = JSON.stringify([facts, themed("--line"), this.zooms]);
    if (!this.element.isShown || this.isHeld || signature === this.drawn) return;
    const isNew = !this.area.data;
    this.drawn = signature;
    const { traces, layout } = make();
    const usual = {
      margin: { l: 8, r: 10, t: 6, b: 8 },
      font: { family: "system-ui, sans-serif", size: 11, color: themed("--faint") },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      showlegend: false,
      hovermode: "closest",
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger scrolls the page
    };
    const config = { displayModeBar: false, showTips: false, showAxisRangeEntryBoxes: false, doubleClick: "autosize" };
    const data = traces.map((trace) => ({ type: "scatter", hoverinfo: "none", ...trace }));
    Plotly.react(this.area, data, { ...usual, ...layout, uirevision: `${layout.uirevision} ${this.zooms}` }, config);
    if (isNew) this.listen();
  }

  listen() {
    this.area.on("plotly_hover", (event) => this.showTip(event));
    this.area.on("plotly_click", (event) => this.onPick(event.points[0]));
    this.area.on("plotly_selected", (event) => event && this.onSelect(event));
    this.area.on("plotly_relayout", (changes) => {
      if (Object.keys(changes).some((key) => key.includes("range"))) this.noteZoom();
    });
    // Plotly also ends a hover when it draws again, and that must not take the tip away.
    this.area.on("plotly_unhover", (event) => event.event?.isTrusted && this.hideTip());
  }

  noteZoom() {
    const { xaxis, yaxis } = this.area.layout;
    this.reset.hidden = Boolean(xaxis.autorange && yaxis.autorange);
    this.onZoom(xaxis.autorange ? null : [...xaxis.range]);
  }

  unzoom() {
    this.zooms++;
    this.reset.hidden = true;
    this.onZoom(null);
    if (this.wanted) this.draw(...this.wanted);
  }

  // Drawing would end a drag.
  holdStill() {
    this.isHeld = true;
    const ended = new AbortController();
    const release = () => {
      ended.abort();
      setTimeout(() => {
        this.isHeld = false;
        if (this.wanted) this.draw(...this.wanted);
      });
    };
    for (const name of ["pointerup", "pointercancel"])
      addEventListener(name, release, { capture: true, signal: ended.signal });
  }

  showTip(event) {
    const lines = present([this.onTip(event)]);
    if (!lines.length || !event.event?.clientX) return;
    this.tip.replaceChildren(...lines);
    this.tip.hidden = false;
    const { clientX, clientY } = event.event;
    const { offsetWidth: width, offsetHeight: height } = this.tip;
    const left = clientX + 20 + width < innerWidth ? clientX + 16 : Math.max(4, clientX - 16 - width);
    const top = Math.max(4, Math.min(clientY + 14, innerHeight - height - 4));
    const card = this.element.getBoundingClientRect();
    Object.assign(this.tip.style, { left: `${left - card.left}px`, top: `${top - card.top}px` });
  }

  hideTip() {
    this.tip.hidden = true;
  }

  resize() {
    const width = this.area.clientWidth;
    if (this.area.data && width && this.width && width !== this.width) Plotly.Plots.resize(this.area);
    this.width = width || this.width;
  }

  close() {
    this.observers.forEach((each) => each.disconnect());
    Plotly.purge(this.area);
  }
}
