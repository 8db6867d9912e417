// Small pieces of the page. Text only ever becomes a text node.

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter((child) => child !== null && child !== undefined && child !== false));
  return made;
}

function note(text) {
  return element("p", { className: "note" }, text);
}

function card(...children) {
  return element("div", { className: "card" }, ...children);
}

// `options` are pairs of a value and its label.
function chooser(label, options, chosen, onChoice) {
  const select = element(
    "select",
    { name: label, onchange: () => onChoice(options[select.selectedIndex][0]) },
    options.map(([value, text]) => element("option", { selected: value === chosen }, String(text))),
  );
  return element("label", {}, `${label} `, select);
}

const PALETTE = ["#2563c9", "#e07b1a", "#14936a", "#c8378b", "#7a52c7", "#0e9bb5", "#b59a00", "#d1403a", "#6b8e23", "#8a5a3c"];
const BASELINE_COLOUR = "#6b7686";

// A row that took another path than its backend's usual one has that path in parentheses.
function usualName(backend) {
  return backend.replace(/ \(.*\)/, "");
}

// A backend keeps one colour throughout the page, on whichever path.
const timedCount = (some) => some.filter((row) => row.us !== null).length;
const colours = new Map();
for (const [backend, own] of [...groupBy(rows, (row) => usualName(row.backend))].sort((a, b) => timedCount(b[1]) - timedCount(a[1]))) {
  const taken = [...colours.values()];
  const grey = own[0].isBaseline && !taken.includes(BASELINE_COLOUR);
  const count = taken.length - taken.includes(BASELINE_COLOUR);
  colours.set(backend, grey ? BASELINE_COLOUR : PALETTE[count % PALETTE.length]);
}

function colourOf(backend) {
  return colours.get(usualName(backend));
}

function backendLabel(backend) {
  const dot = element("span", { className: "dot" });
  dot.style.background = colourOf(backend);
  return [dot, backend];
}

// Fills a section only when it comes near the window, so that a report of many ops opens at once.
const fillers = new Map();
const watcher = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach((entry) => fill(entry.target)),
  { rootMargin: "400px" },
);

function fill(section) {
  const filler = fillers.get(section);
  if (!fillers.delete(section)) return;
  watcher.unobserve(section);
  filler(section);
  section.classList.remove("waiting");
}

function addSection(id, title, filler, { lazy = false } = {}) {
  const section = element("section", { id, className: "waiting" }, element("h2", {}, title));
  const onclick = () => fill(section);
  document.querySelector("main").append(section);
  document.querySelector("nav").append(element("a", { href: `#${id}`, className: lazy ? "op" : "", title, onclick }, title));
  fillers.set(section, filler);
  if (lazy) watcher.observe(section);
  else fill(section);
}
