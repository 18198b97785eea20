"use strict";
// Making and updating elements. A string only ever becomes a text node.
//
// A refresh changes only what differs, so that a selection, a scroll position, a hover and a drag all outlast it.

function h(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...present(children));
  return element;
}

function present(children) {
  return children.flat(Infinity).filter((child) => child || child === 0);
}

function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Fills `element` anew only when `facts` differ from the last time's.
function fill(element, facts, make) {
  const signature = JSON.stringify(facts);
  if (element.filledWith === signature) return;
  element.filledWith = signature;
  element.replaceChildren(...present([make()]));
}

// Gives `parent` these children, and moves none that is in its place.
function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = child.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

// One long-lived part for each key. Those whose keys are gone are closed.
class Parts {
  constructor(make) {
    this.make = make;
    this.known = new Map();
  }

  of(keys) {
    const wanted = new Set(keys);
    for (const [key, part] of this.known) {
      if (wanted.has(key)) continue;
      part.close?.();
      this.known.delete(key);
    }
    for (const key of keys) if (!this.known.has(key)) this.known.set(key, this.make(key));
    return keys.map((key) => this.known.get(key));
  }

  close() {
    this.of([]);
  }
}

// Calls `onShow` each time that the element scrolls into view. `element.isShown` says whether it is.
function whenShown(element, onShow) {
  const observer = new IntersectionObserver(
    (entries) => {
      element.isShown = entries.at(-1).isIntersecting;
      if (element.isShown) onShow();
    },
    { rootMargin: "300px" },
  );
  observer.observe(element);
  return observer;
}

function section(title, ...children) {
  return h("section", {}, h("h2", {}, title), children);
}

function swatch(colour) {
  return h("span", { className: "swatch", style: `background: ${colour}` });
}

function badge(state, detail) {
  return h("span", { className: `state ${state}` }, detail ? `${state} (${detail})` : state);
}

// A <select> of [value, label] pairs.
function setOptions(select, options, value) {
  fill(select, options, () => options.map(([each, label]) => h("option", { value: each }, label)));
  if (select.value !== value) select.value = value;
}

// A metric may be called "constructor".
function own(object, key) {
  return object && Object.hasOwn(object, key) ? object[key] : undefined;
}

function keysOf(objects) {
  return [...new Set(objects.flatMap((each) => Object.keys(each ?? {})))];
}
