// The result of a search.

const key = data.objective === "median" ? "avg" : data.objective;
const unit = key === "throughput" ? "calls/s" : `${key}, ms`;
const ran = data.entries.filter((entry) => !entry.error);
const standing = (entry) => (entry.error ? "error" : [entry.recommended && "best", entry.tied && "tie", entry.defaults && "defaults", !entry.within_limit && "over the limit"].filter(Boolean).join(", "));
const detail = element("pre", { id: "detail" });
const chart = element("div", { id: "chart" });
const figures = [...new Set(["avg", "p90", "p95", key, "processes"])];

const table = sortableTable([
  { name: "configuration", cell: (entry) => entry.configuration, key: (entry) => entry.configuration },
  { name: "", cell: (entry) => element("span", { className: entry.error ? "bad" : "good" }, standing(entry)), key: (entry) => standing(entry) || null },
  ...figures.map((name) => ({ name: /^(avg|p\d)/.test(name) ? `${name}, ms` : name, figure: true, cell: (entry) => figure(entry[name]), key: (entry) => entry[name] })),
], (entry) => { detail.textContent = [`$ ${entry.command}`, entry.error ?? entry.code_snippet?.code ?? ""].join("\n\n"); });

startPage(`ortperf tune: ${data.model}`, `${ran.length} configurations measured`);
document.body.append(
  card(null, element("ul", {}, ...data.conclusion.map((line) => element("li", {}, line))), element("div", { className: "scroll" }, chart)),
  card(null, table.node),
  card(null, detail),
);
table.show(data.entries);
table.select(data.entries.find((entry) => entry.recommended) ?? data.entries[0]);
draw(chart, () => [[{
  type: "bar", orientation: "h", x: ran.map((entry) => entry[key]), y: ran.map((entry) => label(entry.configuration)),
  text: ran.map(standing), textposition: "outside", cliponaxis: false,
  marker: { color: ran.map((entry) => colour(entry.recommended ? "good" : entry.tied ? "new" : entry.defaults ? "warn" : "old")) },
}], { height: 70 + 24 * ran.length, margin: { l: 10, r: 90, t: 26, b: 10 }, xaxis: { title: { text: unit }, side: "top" }, yaxis: { type: "category", autorange: "reversed" } }]);
