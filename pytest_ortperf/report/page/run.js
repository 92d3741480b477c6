// The report of a run.

const cases = data.cases;
const tone = (one) => (one.failed || one.verdict === "regressed" ? "bad" : one.is_flagged ? "warn" : ["ok", "improved"].includes(one.verdict) ? "good" : "faint");
const median = (one) => one.latency_ms?.median;
const isRate = (reading) => (reading.track ? reading.track.startsWith("-") : ["throughput", "tokens"].includes(reading.metric));
const latencyText = (one) => milliseconds(median(one));
const axesText = (one) => Object.entries(one.axes).map(([name, value]) => `-${name}:${value}`).join("");
const configuration = (one) => `${one.provider.replace("ExecutionProvider", "").toLowerCase()}-t${one.threads}${axesText(one)}${one.worker ? ` on ${one.worker}` : ""}`;
// The id without the axes, which the heat map lays across.
function subject(one) {
  const end = `-t${one.threads}${axesText(one)}]`;
  return one.id.endsWith(end) ? one.id.slice(0, -end.length).replace(/\w+$/, "").replace(/-$/, "]").replace(/\[$/, "") : one.id;
}

const linkTo = (one) => `#case=${encodeURIComponent(one.title.toWellFormed())}`;

function intervalBar(one) {
  const reading = one.reading;
  if (!reading?.ratio) return "";
  // Linear near zero and compressed far from it, so that +3% and 300x both show.
  const place = (ratio) => Math.max(2, Math.min(98, 40 + 15 * Math.asinh(Math.log(ratio) / 0.04)));
  const mark = (className, ratio) => {
    const node = element("div", { className });
    node.style.left = `${place(ratio)}%`;
    return node;
  };
  const span = mark("span", reading.low ?? reading.ratio);
  span.style.width = `${place(reading.high ?? reading.ratio) - place(reading.low ?? reading.ratio)}%`;
  const limit = mark("limit", Math.max(0.001, 1 + (isRate(reading) ? -1 : 1) * (reading.limit ?? 0)));
  return element("div", { className: `interval ${tone(one)}` }, mark("zero", 1), limit, span, mark("point", reading.ratio));
}

const table = sortableTable([
  { name: "case", cell: (one) => one.title, key: (one) => one.title },
  { name: "verdict", cell: (one) => element("span", { className: tone(one) }, one.verdict_text), key: (one) => cases.indexOf(one) },
  { name: "old -> new", figure: true, cell: (one) => one.figures_text, key: median },
  { name: "change", figure: true, cell: (one) => one.change_text, key: (one) => one.reading?.ratio },
  { name: "range", cell: intervalBar, key: (one) => one.reading?.low },
  { name: "limit and method", cell: (one) => one.limit_text, key: (one) => one.limit_text },
], (one, isChosen) => {
  showCase(one);
  // An address that names a case always names the one that is shown.
  if (isChosen || location.hash) history.replaceState(null, "", one ? linkTo(one) : location.href.split("#")[0]);
  if (isChosen) reveal(detail);
});
table.node.classList.add("cases");
const search = element("input", { id: "search", type: "search", placeholder: "Filter cases", oninput: refresh });
const verdicts = ["all verdicts", ...new Set(cases.map((one) => one.verdict))];
const verdict = element("select", { id: "verdict", onchange: refresh }, ...verdicts.map((name) => element("option", {}, name)));
const count = element("span", { id: "count", className: "faint" });
const shade = element("select", { id: "shade", onchange: refresh }, element("option", { value: "change" }, "change in latency"), element("option", {}, "latency"));
const detail = element("section", { id: "detail" });
const matrix = element("div", { className: "scroll" }, element("div", { id: "heat-map" }));

function refresh() {
  const words = search.value.toLowerCase().split(/\s+/);
  const shown = cases.filter((one) => (verdict.selectedIndex === 0 || one.verdict === verdict.value) && words.every((word) => one.title.toLowerCase().includes(word)));
  table.show(shown);
  if (!shown.includes(table.selected())) table.select(shown[0]);
  count.textContent = `${shown.length} of ${cases.length}`;
  drawMatrix(shown.filter(median));
}

// The widest figure, "+470.9%", with its gaps; a letter of a name; and the margins of a chart. All are in pixels.
const CELL_WIDTH = 76, LETTER_WIDTH = 7, MARGINS = 40;
const MOST_COLUMNS_WITH_FIGURES = 16;
const longestName = () => (isNarrow() ? 16 : 60);
const distinct = (some, name) => [...new Set(some.map(name))].sort((a, b) => a.localeCompare(b, "en", { numeric: true }));

// A figure that is cut off reads as another number. So the columns that don't fit go into a further heat map, below.
function drawMatrix(shown) {
  let [rowOf, columnOf] = [subject, configuration];
  if (distinct(shown, columnOf).length > Math.max(8, distinct(shown, rowOf).length)) [rowOf, columnOf] = [columnOf, rowOf];
  const columns = distinct(shown, columnOf);
  const hasFigures = columns.length <= MOST_COLUMNS_WITH_FIGURES;
  const letters = Math.min(longestName(), Math.max(0, ...distinct(shown, rowOf).map((name) => name.length)));
  const room = matrix.clientWidth - MARGINS - LETTER_WIDTH * letters;
  const across = hasFigures ? Math.max(1, Math.floor(room / CELL_WIDTH)) : columns.length;
  const times = shown.map((one) => Math.log(median(one)));
  const layout = { rowOf, columnOf, hasFigures, fastest: Math.min(...times), slowest: Math.max(...times) };

  const mapCount = Math.max(1, Math.ceil(columns.length / across));
  while (matrix.children.length > mapCount) matrix.lastChild.remove();
  while (matrix.children.length < mapCount) matrix.append(element("div"));
  [...matrix.children].forEach((heatMap, index) => {
    const itsColumns = columns.slice(index * across, (index + 1) * across);
    drawHeatMap(heatMap, shown.filter((one) => itsColumns.includes(columnOf(one))), layout);
  });
}

function drawHeatMap(heatMap, shown, { rowOf, columnOf, hasFigures, fastest, slowest }) {
  const [rows, columns] = [distinct(shown, rowOf), distinct(shown, columnOf)];
  const grid = rows.map(() => columns.map(() => null));
  for (const one of shown) grid[rows.indexOf(rowOf(one))][columns.indexOf(columnOf(one))] = one;
  // A change is shaded by its own limit, since stored times are coarser than a replay.
  const byChange = shade.value === "change";
  const each = (value, empty = "") => grid.map((row) => row.map((one) => (one ? value(one) : empty)));
  const ticks = (names, most) => ({ tickvals: names.map((_, index) => index), ticktext: names.map((name) => label(shorten(name, most))), showgrid: false, zeroline: false, fixedrange: true });
  draw(heatMap, () => [[{
    type: "heatmap",
    z: each((one) => (byChange ? Math.log(one.ratio ?? 1) / Math.max(0.01, one.comparisons.median?.tolerance ?? 0.05) : Math.log(median(one))), null),
    text: each((one) => (!byChange ? latencyText(one) : one.ratio === null ? label(one.verdict) : percent(one.ratio))),
    hovertext: each((one) => `${label(one.title)}<br>${label(one.figures_text)} ${one.change_text} ${label(one.verdict_text)}`),
    hoverinfo: "text", hoverongaps: false, texttemplate: hasFigures ? "%{text}" : "", textfont: { size: 12 },
    xgap: 2, ygap: 2, showscale: false,
    ...(byChange
      ? { zmin: -4, zmax: 4, colorscale: [[0, colour("new")], [0.5, colour("even")], [1, colour("bad")]] }
      : { zmin: fastest, zmax: slowest, colorscale: [[0, colour("even")], [1, colour("warn")]] }),
  }], {
    height: (columns.length > 6 ? 150 : 50) + 28 * rows.length,
    xaxis: { ...ticks(columns, 32), side: "top" },
    yaxis: { ...ticks(rows, longestName()), autorange: "reversed" },
  }]).then(() => {
    heatMap.removeAllListeners("plotly_click");
    heatMap.on("plotly_click", ({ points: [point] }) => {
      if (!grid[point.y][point.x]) return;
      table.select(grid[point.y][point.x], true);
    });
  });
}

function distributions(one) {
  const traces = Object.entries(one.distribution_ms).map(([side, values]) => ({
    name: label(side), x: values, y: values.map((_, index) => (100 * (index + 0.5)) / values.length),
    mode: "lines", line: { color: colour(side === "old" ? "old" : "new"), width: 2.5 },
  }));
  return [traces, { showlegend: true, xaxis: latencyAxis(traces.flatMap((trace) => trace.x)), yaxis: { title: { text: "calls this fast" }, ticksuffix: "%" } }];
}

// The figures in the text come from a process that ran alone, and those of the chart from the comparison.
function whyTheChartDiffers(one) {
  const calls = one.distribution_ms.new ?? [];
  const charted = calls[Math.floor(calls.length / 2)];
  if (!one.distribution_ms.old || Math.abs(Math.log(charted / median(one))) < 0.1) return null;
  return `The new version's median is ${milliseconds(charted)} here, and was ${latencyText(one)} when it then ran alone. `
    + "A shared machine changes speed, and taking turns empties caches. The change comes only from the calls in this chart, where both versions met the same machine.";
}

function loadCurve(one) {
  const traces = Object.entries(one.load.curve).flatMap(([side, points]) => [["median", "median_ms", "solid"], ["p90", "p90_ms", "dot"]].map(([name, key, dash]) => ({
    name: `${label(side)} ${name}`, x: points.map((point) => point.per_s), y: points.map((point) => point[key]), mode: "lines+markers",
    line: { color: colour(side === "old" ? "old" : "new"), dash }, marker: { size: points.map((point) => (point.kept_up ? 6 : 11)), symbol: points.map((point) => (point.kept_up ? "circle" : "x")) },
  })));
  const gated = { type: "line", x0: one.load.per_s, x1: one.load.per_s, yref: "paper", y0: 0, y1: 1, line: { color: colour("warn"), width: 1 } };
  return [traces, { showlegend: true, shapes: [gated], xaxis: { title: { text: "calls a second (line: the gated rate; ×: fell behind)" }, rangemode: "tozero" }, yaxis: latencyAxis(traces.flatMap((trace) => trace.y)) }];
}

function operators(one) {
  const rows = one.explanation.operators;
  const bars = (side) => ({ type: "bar", orientation: "h", name: side, y: rows.map((row) => label(row.op)), x: rows.map((row) => row[`${side}_ms`]), marker: { color: colour(side) } });
  return [[bars("old"), bars("new")], { xaxis: { title: { text: "ms in a profiled call" } }, yaxis: { type: "category", autorange: "reversed" } }];
}

function feedChanges(one) {
  const feeds = one.feeds.slice(0, 12);
  const each = (value) => feeds.map((feed) => 100 * value(feed));
  return [[{
    mode: "markers", x: each((feed) => feed.ratio - 1), y: feeds.map((feed) => label(shorten(feed.feed, isNarrow() ? 20 : 40))),
    error_x: { array: each((feed) => feed.high - feed.ratio), arrayminus: each((feed) => feed.ratio - feed.low), color: colour("old") },
    marker: { size: 9, color: feeds.map((feed) => colour(feed.verdict === "regressed" ? "bad" : "new")) },
  }], { showlegend: false, xaxis: { title: { text: "change in latency" }, ticksuffix: "%", rangemode: "tozero" }, yaxis: { type: "category", autorange: "reversed" } }];
}

function scaling(kin) {
  const points = [...kin].sort((a, b) => a.thread_count - b.thread_count);
  const x = points.map((one) => one.thread_count);
  const line = (name, y, more) => ({ name, x, y, mode: "lines+markers", line: { color: colour(name === "new" ? "new" : "old"), ...more } });
  const traces = [line("new", points.map(median))];
  if (points.every((one) => one.ratio !== null)) traces.push(line("old, derived", points.map((one) => median(one) / one.ratio)));
  traces.push({ ...line("perfect scaling", x.map((threads) => (median(points[0]) * x[0]) / threads), { dash: "dot", width: 1 }), mode: "lines" });
  return [traces, { xaxis: { title: { text: "threads" }, tickvals: x }, yaxis: { title: { text: "median, ms" }, rangemode: "tozero" } }];
}

function showCase(one) {
  for (const node of detail.querySelectorAll(".js-plotly-plot")) node.drawing.then(() => Plotly.purge(node));
  if (!one) return detail.replaceChildren(element("span", { className: "faint" }, "No case matches."));
  const kin = cases.filter((other) => median(other) && other.thread_count && subject(other) === subject(one) && other.provider === one.provider && other.worker === one.worker && axesText(other) === axesText(one));
  const charts = [
    Object.keys(one.distribution_ms).length && [one.distribution_ms.old ? "Calls, while old and new alternated" : "Calls", () => distributions(one), whyTheChartDiffers(one)],
    one.load?.per_s && ["Latency against rate", () => loadCurve(one)],
    one.feeds.length && ["Each shape and branch", () => feedChanges(one)],
    one.explanation?.parts.length && ["Parts of a call", () => callParts(one)],
    one.explanation?.operators.length && ["Operators that differ", () => operators(one)],
    new Set(kin.map((other) => other.thread_count)).size > 1 && ["Scaling with threads", () => scaling(kin)],
  ].filter(Boolean).map(([title, describe, remark]) => ({ title, describe, remark, node: element("div") }));
  const figures = [...one.all_figures, ...(one.runtime ? [["Runtime", one.runtime]] : [])];
  const listed = figures.map(([title, text]) => element("div", {}, element("span", { className: "faint" }, title), ` ${text}`));
  detail.replaceChildren(
    element("h2", {}, `${one.title}: `, element("span", { className: tone(one) }, one.verdict_text)),
    element("pre", {}, [one.message, one.others_text, ...one.notes].filter(Boolean).join("\n")),
    ...(one.proved ? [provedLines(one.proved)] : []),
    ...one.commands.map(([title, command]) => copyable(title, command)),
    element("div", { className: "controls" }, element("a", { href: linkTo(one) }, "Link to this case")),
    element("div", { className: "columns" }, ...charts.map(({ title, remark, node }) => element("div", {}, element("h2", { className: "faint" }, title), node, element("div", { className: "faint key" }, remark ?? "")))),
    ...codeSections(one),
    element("div", { className: "figures" }, ...listed),
  );
  for (const { node, describe } of charts) draw(node, describe);
}

function openLinkedCase(hash) {
  if (!hash.startsWith("#case=")) return;
  const linked = cases.find((one) => new URL(linkTo(one), location.href).hash === hash);
  [search.value, verdict.selectedIndex] = ["", 0];
  refresh();
  table.select(linked, Boolean(linked));
  if (linked) return;
  const title = new URLSearchParams(hash.slice(1)).get("case");
  detail.replaceChildren(element("span", { className: "warn" }, `This report has no case ${title}. Choose one from the table.`));
  reveal(detail);
}

function weakening({ text, cases }) {
  const link = (one) => element("li", {}, element("a", { href: linkTo(one), onclick: () => openLinkedCase(new URL(linkTo(one), location.href).hash) }, one.title), ` passes only because of this: ${one.figures}`);
  return element("li", {}, text, cases.length ? element("ul", {}, ...cases.map(link)) : null);
}

startPage(`ortperf: ${data.heading}`, data.facts.join(" · "));
if (data.incomplete) document.body.append(card(null, element("span", { className: "bad" }, data.incomplete)));
if (data.weakened.items.length) {
  const list = element("ul", { className: "scroll" }, ...data.weakened.items.map(weakening));
  document.body.append(card(null, element("h2", { className: "warn" }, data.weakened.heading), list));
}
if (!cases.some((one) => one.ratio !== null)) shade.value = "latency";
if (cases.length) {
  document.body.append(
    card(null, element("div", { className: "controls" }, search, verdict, count), table.node, element("div", { className: "faint key" }, data.key.join(" "))),
    detail,
    card(null, element("div", { className: "controls" }, element("h2", {}, "Matrix"), shade), matrix),
  );
  const { hash } = location;
  refresh();
  openLinkedCase(hash);
  let width = innerWidth;
  addEventListener("resize", () => {
    if (innerWidth !== width) refresh();
    width = innerWidth;
  });
  addEventListener("hashchange", () => openLinkedCase(location.hash));
}
if (data.notes.length) document.body.append(card("Notes", element("ul", { className: "scroll" }, ...data.notes.map((note) => element("li", {}, note)))));
