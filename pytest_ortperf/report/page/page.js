"use strict";
// What every page shares: elements, the theme, tables and charts.

const data = JSON.parse(document.getElementById("data").textContent);
const drawn = new Map();

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child !== null && child !== undefined));
  return node;
}

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
// Plotly reads some HTML in its labels.
const label = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const shorten = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);
const figure = (value) => (value === null || value === undefined ? "" : Number(value.toPrecision(4)).toLocaleString("en", { maximumSignificantDigits: 4 }));
const milliseconds = (ms) => (ms >= 0.1 || ms === 0 ? `${ms.toFixed(2)} ms` : `${(ms * 1000).toFixed(1)} µs`);
const isNarrow = () => matchMedia("(max-width: 760px)").matches;
// There a swipe must scroll the page, and not zoom a chart.
const isTouched = () => isNarrow() || matchMedia("(pointer: coarse)").matches;
const percent = (ratio) => (ratio >= 10 ? `${figure(ratio)}x` : `${ratio >= 1 ? "+" : ""}${((ratio - 1) * 100).toFixed(1)}%`);

function startPage(title, subtitle) {
  const root = document.documentElement;
  root.dataset.theme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const toggle = element("button", { id: "theme", textContent: "Light / dark" });
  toggle.onclick = () => {
    root.dataset.theme = root.dataset.theme === "dark" ? "light" : "dark";
    for (const [node, describe] of drawn) node.isConnected ? draw(node, describe) : drawn.delete(node);
  };
  document.title = title;
  const heading = element("div", {}, element("h1", {}, title), element("div", { className: "faint" }, subtitle));
  document.body.append(element("header", {}, heading, toggle));
}

function card(title, ...children) {
  return element("section", {}, title ? element("h2", {}, title) : null, ...children);
}

// What a row opens may begin below the screen, or above it. The keyboard goes on from there too.
function reveal(node) {
  const { top } = node.getBoundingClientRect();
  if (top < 0 || top > innerHeight * 0.75) node.scrollIntoView({ block: "start" });
  node.tabIndex = -1;
  node.focus({ preventScroll: true });
}

// Text to paste elsewhere, with a button that copies it.
function copyable(title, text) {
  const shown = element("pre", {}, text);
  const button = element("button", { textContent: "Copy", ariaLabel: `Copy: ${title}` });
  button.onclick = async () => {
    getSelection().selectAllChildren(shown);
    // The clipboard's own interface is missing on a page that is served over plain HTTP.
    const isCopied = await (navigator.clipboard?.writeText(text) ?? Promise.reject()).then(() => true, () => document.execCommand("copy"));
    button.textContent = isCopied ? "Copied" : "Selected";
  };
  return element("div", { className: "copyable" }, element("span", { className: "faint" }, title), shown, button);
}

// `describe` returns traces and a layout. It is called again when the theme changes.
function draw(node, describe) {
  drawn.set(node, describe);
  const [traces, layout] = describe();
  const axis = (own) => ({ gridcolor: colour("line"), zerolinecolor: colour("old"), automargin: true, fixedrange: isTouched(), ...own });
  const themed = {
    height: 270,
    margin: { l: 10, r: 10, t: 26, b: 10 },
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    font: { color: colour("ink"), family: "system-ui, sans-serif", size: 12 },
    dragmode: isTouched() ? false : "zoom",
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    ...layout,
    xaxis: axis(layout.xaxis),
    yaxis: axis(layout.yaxis),
  };
  node.style.height = `${themed.height}px`;
  return node.drawing = Plotly.react(node, traces, themed, { displayModeBar: false, responsive: true });
}

// Plotly would label 20 on a log axis as a small "2", so the ticks are given.
function latencyAxis(values) {
  const [least, most, title] = [Math.min(...values), Math.max(...values), { text: "latency, ms" }];
  if (most <= 8 * least) return { title };
  const tickvals = [];
  for (let power = Math.floor(Math.log10(least)); 10 ** power <= most; power++) {
    tickvals.push(...(most > 300 * least ? [1] : [1, 2, 5]).map((digit) => digit * 10 ** power));
  }
  return { title, type: "log", tickvals, ticktext: tickvals.map(figure) };
}

// Columns have a `name`, a `cell` and a `key` to sort by. Returns the element, and a way to set its rows.
// `onSelect` also learns whether the reader chose the row.
function sortableTable(columns, onSelect) {
  let rows = [], sorted = null, direction = 1, selected = null;
  const body = element("tbody");
  const headings = columns.map((column) => element("th", { className: column.figure ? "figure" : "", tabIndex: 0 }, column.name));
  const activate = (node, action) => {
    node.onclick = action;
    // A handler that is set as a property cancels the key by returning false, so this one is added.
    node.addEventListener("keydown", (event) => event.key === "Enter" && action());
  };
  const order = (a, b) => {
    const [x, y] = [sorted.key(a) ?? null, sorted.key(b) ?? null];
    if (x === null || y === null) return (x === null) - (y === null);
    return direction * (typeof x === "string" ? x.localeCompare(y, "en", { numeric: true }) : x - y);
  };
  function select(row, isChosen = false) {
    selected = row;
    for (const line of body.children) line.setAttribute("aria-selected", line.row === row);
    onSelect(row, isChosen);
  }
  function fill() {
    body.replaceChildren(...(sorted ? [...rows].sort(order) : rows).map((row) => {
      const cells = columns.map((column) => element("td", { className: column.figure ? "figure" : "" }, column.cell(row)));
      cells.forEach((cell, index) => (cell.dataset.heading = columns[index].name));
      const line = element("tr", { row, tabIndex: 0 }, ...cells);
      line.setAttribute("aria-selected", row === selected);
      activate(line, () => select(row, true));
      return line;
    }));
  }
  headings.forEach((heading, index) => activate(heading, () => {
    direction = sorted === columns[index] ? -direction : 1;
    sorted = columns[index];
    for (const other of headings) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
    fill();
  }));
  const table = element("table", {}, element("thead", {}, element("tr", {}, ...headings)), body);
  return { node: element("div", { className: "scroll rows" }, table), select, selected: () => selected, show(wanted) { rows = wanted; fill(); } };
}
