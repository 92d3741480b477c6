// What a case of code adds to the report of a run: the lines that cost the time, the two sides' sessions, and a differential flame graph.

function provedLines({ heading, causes }) {
  const place = ({ text, link }) => element("code", {}, link ? element("a", { href: link }, text) : text);
  const item = ({ places, share_text }) => element("li", {}, ...places.flatMap((own) => [", ", place(own)]).slice(1), share_text && `: ${share_text}`);
  return element("div", { className: "proved" }, `${heading}:`, element("ul", {}, ...causes.map(item)));
}

function callParts(one) {
  const rows = one.explanation.parts;
  const name = (row) => label(row.model === null ? "Python" : `${row.part === "runs" ? "runs of" : "building"} ${shorten(row.model, 30)}`);
  const bars = (side) => ({ type: "bar", orientation: "h", name: side, y: rows.map(name), x: rows.map((row) => row[`${side}_ms`]), marker: { color: colour(side) } });
  return [Object.keys(one.explanation.sessions).map(bars), { showlegend: true, xaxis: { title: { text: "ms in a traced call" } }, yaxis: { type: "category", autorange: "reversed" } }];
}

// For one model on one side, the lines under each heading.
function sessionFacts(sessions) {
  const runs = sessions.flatMap((session) => session.runs);
  const each = (text) => [...new Set(sessions.flatMap(text))];
  const fed = (run) => `${run.count} × ${Object.entries(run.inputs).map(([name, shape]) => `${name} ${shape}`).join(", ")}`;
  return {
    provider: each((session) => session.provider.replace("ExecutionProvider", "")),
    threads: each((session) => String(session.threads ?? "default")),
    options: each((session) => Object.entries(session.options).map(([name, value]) => `${name} = ${value}`)),
    built: each((session) => (session.built === "call" ? "in every timed call" : `once, at ${session.built.replace("_", " ")}`)),
    "runs in a call": [...runs.slice(0, 6).map(fed), ...(runs.length > 6 ? [`and ${runs.length - 6} more shapes`] : [])],
  };
}

function sessionTable(bySide) {
  const sides = Object.keys(bySide);
  const models = new Set(sides.flatMap((side) => bySide[side].map((session) => session.model)));
  const rows = [...models].flatMap((model) => {
    const facts = sides.map((side) => sessionFacts(bySide[side].filter((session) => session.model === model)));
    const lines = Object.keys(facts[0]).filter((name) => facts.some((own) => own[name].length)).map((name) => {
      const texts = facts.map((own) => own[name].join("\n") || "none");
      const className = new Set(texts).size > 1 ? "warn" : "";
      return element("tr", {}, element("td", { className: "faint" }, name), ...texts.map((text) => element("td", { className }, text)));
    });
    return [element("tr", {}, element("th", {}, model), ...sides.map((side) => element("th", {}, side))), ...lines];
  });
  return element("table", { className: "sessions" }, ...rows);
}

// Each function is as wide as its time on one side, and coloured by how that changed. Its callees are below it.
function flameGraph(functions, hasOld) {
  const area = element("div", { className: "flames" });
  const width = element("select", { id: "flame-side", onchange: () => fill(0) }, element("option", { value: "new" }, "widths by new times"), hasOld ? element("option", { value: "old" }, "widths by old times") : null);
  const largest = Math.max(1e-9, ...functions.map((row) => Math.abs(row.new_ms - row.old_ms)));
  function fill(top) {
    const time = (row) => row[`${width.value}_ms`];
    const root = functions[top], starts = [0], boxes = [];
    for (let index = top; index === top || (index < functions.length && functions[index].depth > root.depth); index++) {
      const row = functions[index], level = row.depth - root.depth, share = time(row) / (time(root) || 1);
      const change = hasOld ? (row.new_ms - row.old_ms) / largest : 0;
      const place = row.file ? ` (${row.file}:${row.line})` : "";
      const times = `${hasOld ? `${milliseconds(row.old_ms)} → ` : ""}${milliseconds(row.new_ms)}`;
      const box = element("button", { title: `${row.name}${place}: ${times}`, onclick: () => fill(index === top ? 0 : index) }, `${row.name}${place} ${times}`);
      Object.assign(box.style, {
        left: `${100 * starts[level]}%`, width: `${100 * share}%`, top: `${22 * level}px`,
        background: `color-mix(in srgb, var(--${change > 0 ? "bad" : "new"}) ${Math.round(60 * Math.abs(change))}%, var(--even))`,
      });
      starts[level + 1] = starts[level];
      starts[level] += share;
      if (share > 0.002) boxes.push([level, box]);
    }
    area.style.height = `${22 * (1 + Math.max(0, ...boxes.map(([level]) => level)))}px`;
    area.replaceChildren(...boxes.map(([, box]) => box));
  }
  fill(0);
  const key = `${hasOld ? "Red got slower, and blue faster. " : ""}Click a function to widen it, and the top one to go back.`;
  return element("div", {}, element("div", { className: "controls" }, width, element("span", { className: "faint" }, key)), area);
}

function codeSections(one) {
  const bySide = Object.keys(one.explanation?.sessions ?? {}).length ? one.explanation.sessions : { new: one.sessions ?? [] };
  const functions = one.explanation?.functions ?? [];
  return [
    Object.values(bySide).some((sessions) => sessions.length) && ["Sessions", sessionTable(bySide)],
    functions.length > 1 && ["Functions, in a profiled call", flameGraph(functions, "old" in bySide)],
  ].filter(Boolean).map(([title, node]) => element("div", { className: "wide" }, element("h2", { className: "faint" }, title), node));
}
