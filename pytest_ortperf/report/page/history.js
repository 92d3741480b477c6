// Each case's latency along its history.

const last = (series) => series.points.at(-1);
const notCompared = (series) => series.points.slice(1).filter((point) => point.ratio === null).length;
// A change that wasn't compared may have been of any size, so it is never counted as none.
function sinceTheFirst(series) {
  const [missing, changes] = [notCompared(series), series.points.length - 1];
  if (changes === 0) return "one version";
  if (missing === 0) return percent(last(series).relative);
  const warning = missing === changes ? "not compared" : `${percent(last(series).relative)}, and ${missing} not compared`;
  return element("span", { className: "warn" }, warning);
}
const chart = element("div", { id: "chart" });
const chartTitle = element("h2");

const trackedCharts = element("div", { className: "columns" });
const steps = element("ul", { id: "steps" });

function showTracked(points, xaxis) {
  const names = [...new Set(points.flatMap((point) => Object.keys(point.tracked)))];
  const nodes = names.map(() => element("div"));
  trackedCharts.replaceChildren(...nodes);
  names.forEach((name, index) => draw(nodes[index], () => [
    [{ y: points.map((point) => point.tracked[name] ?? null), mode: "lines+markers", line: { color: colour("new"), shape: "hv" } }],
    { xaxis, yaxis: { title: { text: label(name) } } },
  ]));
}

function showSeries({ id, points }, isChosen) {
  chartTitle.textContent = id;
  const x = points.map((_, index) => index);
  const xaxis = { tickvals: x, ticktext: points.map((point) => label(point.source)), zeroline: false, range: [-0.6, points.length - 0.4] };
  const highest = Math.max(...points.flatMap((point) => [point.latency_ms, point.measured_ms]));
  const largestFirst = points.filter((point) => point.step).sort((a, b) => Math.abs(Math.log(b.ratio)) - Math.abs(Math.log(a.ratio)));
  steps.replaceChildren(...largestFirst.map((point) => element("li", {},
    element("span", { className: point.ratio > 1 ? "bad" : "good" }, percent(point.ratio)), ` at ${point.source}: ${[...point.changes, point.subject].filter(Boolean).join("; ")}`)));
  points.forEach((point, index) => {
    if (index === 0 || point.ratio !== null) return;
    const stored = `stored times went from ${milliseconds(points[index - 1].measured_ms)} to ${milliseconds(point.measured_ms)}, in separate runs`;
    steps.append(element("li", {}, element("span", { className: "warn" }, "not compared"), ` at ${point.source}: ${[...point.changes, point.subject, stored].filter(Boolean).join("; ")}`));
  });
  showTracked(points, xaxis);
  if (isChosen) reveal(chartTitle);
  const hover = (point) => [point.when.slice(0, 10), point.subject, ...point.changes, `measured ${figure(point.measured_ms)} ms on ${point.machine}`];
  draw(chart, () => [[
    {
      name: "derived from the measured changes", x, y: points.map((point) => point.latency_ms),
      mode: "lines+markers+text", line: { color: colour("new"), shape: "hv" }, textposition: "top center", cliponaxis: false,
      text: points.map((point, index) => (point.step ? percent(point.ratio) : index && point.ratio === null ? "not compared" : "")),
      marker: {
        size: points.map((point) => (point.step ? 11 : 6)),
        color: points.map((point) => colour(!point.step ? "new" : point.ratio > 1 ? "bad" : "good")),
      },
      hovertext: points.map((point) => hover(point).filter(Boolean).map(label).join("<br>")), hoverinfo: "y+text",
    },
    { name: "as measured, on whichever machine", x, y: points.map((point) => point.measured_ms), mode: "markers", marker: { color: colour("old"), symbol: "x-thin-open", size: 8 } },
  ], {
    height: 420,
    xaxis,
    // The room above the line is for its labels. The legend goes below, since on a phone it would cover them.
    yaxis: { title: { text: "median, ms" }, range: [0, 1.15 * highest] },
    legend: { orientation: "h", x: 0, y: 0, yref: "container", yanchor: "bottom" },
  }]);
}

function stepCount(series) {
  const count = series.points.filter((point) => point.step).length;
  return count || !notCompared(series) ? count : "unknown";
}

const table = sortableTable([
  { name: "case", cell: (series) => series.id, key: (series) => series.id },
  { name: "now, ms", figure: true, cell: (series) => figure(last(series).latency_ms), key: (series) => last(series).latency_ms },
  { name: "since the first baseline", figure: true, cell: sinceTheFirst, key: (series) => last(series).relative },
  { name: "steps", figure: true, cell: stepCount, key: (series) => series.points.filter((point) => point.step).length },
], showSeries);

startPage("ortperf history", "Only a measured change from one version to the next moves the line. A change of machine doesn't.");
document.body.append(card(null, chartTitle, chart, steps, trackedCharts), card(null, table.node));
data.sort((a, b) => (notCompared(b) > 0) - (notCompared(a) > 0) || last(b).relative - last(a).relative);
table.show(data);
if (data.length) table.select(data[0]);
