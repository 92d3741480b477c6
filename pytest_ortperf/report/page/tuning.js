// The result of a search. With `measures` of quality, it compared several files.

const key = data.objective;
const heading = (name) => ({ throughput: "calls/s", processes: "processes" }[name] ?? `${name}, ms`);
const ran = data.entries.filter((entry) => !entry.error);
const hasFiles = new Set(data.entries.map((entry) => entry.model)).size > 1;
const title = (entry) => [hasFiles && entry.label, entry.configuration].filter(Boolean).join(" with ");
const marks = (entry) => [entry.recommended && "best", entry.tied && "tie", entry.defaults && "defaults", !entry.within_limit && "over the limit", entry.quality_fault && "loses too much"];
const standing = (entry) => (entry.error ? "error" : marks(entry).filter(Boolean).join(", "));
const colourOf = (entry) => colour(entry.quality_fault ? "bad" : entry.recommended ? "good" : entry.tied ? "new" : entry.defaults ? "warn" : "old");
const detail = element("section", { id: "detail" });
const chart = element("div", { id: "chart" });

const textColumn = (name, text) => ({ name, cell: text, key: text });
const figureColumn = (name, value, show = figure) => ({ name, figure: true, cell: (entry) => (value(entry) === undefined ? "" : show(value(entry))), key: value });
const timeColumn = (name) => figureColumn(heading(name), (entry) => entry[name]);
const standingColumn = { name: "", cell: (entry) => element("span", { className: entry.error || entry.quality_fault ? "bad" : "good" }, standing(entry)), key: (entry) => standing(entry) || null };
const rangeColumn = { name: "95% range", figure: true, cell: (entry) => (entry.low ? `${figure(entry.low)} to ${figure(entry.high)}` : ""), key: (entry) => entry.low };
const errorBars = (entries) => ({ array: entries.map((entry) => entry.high - entry[key]), arrayminus: entries.map((entry) => entry[key] - entry.low), color: colour("ink"), thickness: 1 });

function showDetail(entry, isChosen) {
  const source = entry.code_snippet?.code;
  detail.replaceChildren(...[
    element("h2", {}, title(entry)),
    entry.quality_fault && !entry.error && element("p", {}, entry.quality_fault),
    entry.command && copyable("Measure it again", entry.command),
    entry.error && element("pre", {}, entry.error),
    entry.layers_in_float && copyable("Layers kept in float", entry.layers_in_float.join("\n")),
    source && copyable("Build it", source),
  ].filter(Boolean));
  if (isChosen) reveal(detail);
}

function drawConfigurations() {
  draw(chart, () => [[{
    type: "bar", orientation: "h", x: ran.map((entry) => entry[key]), y: ran.map((entry) => label(title(entry))),
    text: ran.map(standing), textposition: "inside", insidetextanchor: "start",
    error_x: errorBars(ran),
    marker: { color: ran.map(colourOf) },
  }], {
    height: 70 + 24 * ran.length,
    xaxis: { title: { text: `${heading(key)}, with its 95% range` }, side: "top" },
    yaxis: { type: "category", autorange: "reversed", tickvals: ran.map((entry) => label(title(entry))), ticktext: ran.map((entry) => label(shorten(title(entry), isNarrow() ? 22 : 80))) },
  }]);
}

// Files

const bestOfFiles = ran.filter((entry) => entry.best_of_model).sort((a, b) => (key === "throughput" ? -1 : 1) * (a[key] - b[key]));
const scaled = (measure, value) => (measure.name === "score" ? value : value * 100);
const qualityOf = (measure, entry) => scaled(measure, measure.name === "score" ? entry.score : entry.differences[measure.name]);
const measureHeading = (measure) => (measure.name === "score" ? "score" : `${measure.name}, %`);
// An output of another shape has no difference that could be drawn.
const isDrawable = (measure, entry) => measure.name === "score" || qualityOf(measure, entry) < 1e6;
const showQuality = (measure) => (value) => (measure.name === "score" ? figure(value) : value >= 1e6 ? "unlike" : value > 0 && value < 0.001 ? "<0.001" : figure(value));

function tableOfFiles() {
  const megabytes = (name, field) => figureColumn(`${name}, MB`, (entry) => entry[field], (bytes) => figure(Number((bytes / 1e6).toPrecision(3))));
  const files = sortableTable([
    textColumn("file", (entry) => entry.label),
    timeColumn(key),
    standingColumn,
    rangeColumn,
    ...data.measures.map((measure) => figureColumn(measureHeading(measure), (entry) => qualityOf(measure, entry), showQuality(measure))),
    megabytes("size", "size_bytes"),
    megabytes("memory", "memory_bytes"),
    textColumn("settings", (entry) => entry.configuration),
  ], showDetail);
  files.node.classList.add("files");
  files.show(bestOfFiles);
  const absent = data.entries.filter((entry) => entry.error && !entry.configuration);
  const causes = absent.map((entry) => element("li", {}, `${entry.label}: ${entry.error.split("\n")[0]}`));
  return card("Each file at its best settings", files.node, causes.length ? element("ul", { className: "faint" }, ...causes) : null);
}

// Points that lie close together would have their names on top of each other, so a legend names them.
function drawQuality() {
  const [measure] = data.measures;
  const bound = scaled(measure, measure.bound);
  const symbols = ["circle", "square", "diamond", "triangle-up", "cross", "x", "triangle-down", "pentagon", "hexagon"];
  const shown = bestOfFiles.filter((entry) => isDrawable(measure, entry));
  const legendHeight = 20 * shown.length;
  draw(chart, () => [shown.map((entry, index) => ({
    type: "scatter", mode: "markers", name: label(shorten(entry.label, 40)), x: [entry[key]], y: [qualityOf(measure, entry)],
    error_x: errorBars([entry]),
    marker: { color: colourOf(entry), size: entry.recommended ? 18 : 11, symbol: entry.recommended ? "star" : symbols[index % symbols.length] },
    hoverlabel: { namelength: -1 },
  })), {
    height: 340 + (isNarrow() ? legendHeight : 0),
    showlegend: true,
    legend: isNarrow() ? { orientation: "v", x: 0, y: 1, yanchor: "bottom" } : { orientation: "v" },
    xaxis: { title: { text: `${heading(key)}, with its 95% range` }, rangemode: "tozero" },
    yaxis: { title: { text: measureHeading(measure) }, autorange: measure.name === "score" ? true : "reversed" },
    shapes: [{ type: "line", xref: "paper", x0: 0, x1: 1, y0: bound, y1: bound, line: { color: colour("bad"), dash: "dot", width: 1 } }],
    annotations: [{ xref: "paper", x: 0, xanchor: "left", y: bound, yanchor: "top", text: "limit", showarrow: false, font: { color: colour("bad") } }],
  }]);
}

// The page

const table = sortableTable([
  textColumn("configuration", title),
  standingColumn,
  timeColumn(key),
  rangeColumn,
  ...["median", "p90", "p95", "processes"].filter((name) => name !== key).map(timeColumn),
], showDetail);
const [advice, settings] = data.advice;
const comparesFiles = data.measures.length > 0;

startPage(`ortperf tune: ${data.model}`, `${ran.length} configurations measured`);
document.body.append(
  card(null, element("ul", {}, ...data.conclusion.map((line) => element("li", {}, line))), comparesFiles ? chart : element("div", { className: "scroll" }, chart)),
  comparesFiles ? tableOfFiles() : "",
  advice ? card("Use it: best.py lies beside this page", element("p", {}, advice), settings ? copyable("To paste", settings) : null) : "",
  card(comparesFiles ? "Every configuration" : null, table.node),
  detail,
);
table.show(data.entries);
table.select(data.entries.find((entry) => entry.recommended) ?? data.entries[0]);
comparesFiles ? drawQuality() : drawConfigurations();
