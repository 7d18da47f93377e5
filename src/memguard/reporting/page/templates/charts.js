// Draws the panels that timeline.py describes, each as it nears the viewport.
"use strict";

const root = document.querySelector(".memguard");
const colour = (name) => getComputedStyle(root).getPropertyValue(`--${name}`).trim();
const highest = (values) => values.reduce((a, b) => Math.max(a, b ?? 0), 0);
const OPTIONS = { displayModeBar: false, showTips: false, responsive: true };
const PHASE_COLOURS = { train: "teal", validation: "unsure", epoch_end: "grey", between_fits: "grey", outside_fit: "blue" };

// Plotly reads a subset of HTML in its labels.
const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");

function scale(units, largest) {
  const [name, size] = units.findLast(([, size]) => largest >= 2 * size) ?? units[0];
  return { suffix: ` ${name}`, of: (value) => (value === null ? null : value / size) };
}
const timeScale = (seconds) => scale([["s", 1], ["min", 60], ["h", 3600], ["days", 86400]], seconds);
const sizeScale = (bytes) => scale([["MiB", 2 ** 20], ["GiB", 2 ** 30]], bytes);

function layout(x, y) {
  const style = getComputedStyle(root);
  const axis = { gridcolor: colour("rule"), zeroline: false, automargin: true, exponentformat: "none" };
  return {
    margin: { l: 8, r: 8, t: 30, b: 8 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: style.fontFamily, size: 12, color: style.color },
    hoverlabel: { bgcolor: getComputedStyle(document.body).backgroundColor },
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    xaxis: { ...axis, ticksuffix: x.suffix, showgrid: false, hoverformat: ",.1f" },
    yaxis: { ...axis, ticksuffix: y.suffix, hoverformat: ",.2f" },
    shapes: [],
    annotations: [],
  };
}

function markLimit(frame, limit, y) {
  const level = y.of(limit.total);
  const line = { color: colour("bad"), width: 1.5 };
  frame.shapes.push({ type: "line", xref: "paper", x0: 0, x1: 1, y0: level, y1: level, line });
  frame.annotations.push({
    text: `limit (${asText(limit.source)})`, font: { color: line.color }, showarrow: false,
    xref: "paper", x: 0.5, y: level, yanchor: "bottom",
  });
}

function markMoment(frame, label, at, color, { left, height }) {
  const line = { color, width: 1.5, dash: "dot" };
  frame.shapes.push({ type: "line", yref: "y domain", x0: at, x1: at, y0: 0, y1: 1, line });
  frame.annotations.push({
    text: asText(label), font: { color }, showarrow: false,
    x: at, xanchor: left ? "right" : "left", yref: "y domain", y: height, yanchor: "top",
  });
}

function phaseTrace([phase, spans], x) {
  const strip = { name: phase.replace("_", " "), yaxis: "y2", hoverinfo: "skip" };
  if (phase === "checkpoint") {
    const marker = { symbol: "diamond", size: spans.length > 100 ? 4 : 8, color: colour("violet") };
    return { ...strip, mode: "markers", marker, x: spans.map(([, end]) => x.of(end)), y: spans.map(() => 0) };
  }
  return {
    ...strip, mode: "lines", line: { width: 8, color: colour(PHASE_COLOURS[phase]) },
    x: spans.flatMap(([begin, end]) => [x.of(begin), x.of(end), null]),
    y: spans.flatMap(() => [0, 0, null]),
  };
}

function drawHistory(element, panel) {
  const top = highest([...panel.inUse, ...panel.resident, ...panel.workers]);
  const end = highest([...panel.time, ...panel.fixes.map((fix) => fix.time)]);
  const x = timeScale(end);
  const y = sizeScale(top);
  const counter = (name, values, line) => ({
    name, line, x: panel.time.map(x.of), y: values.map(y.of), connectgaps: true,
    mode: values.length > 1 ? "lines" : "markers",
  });
  const traces = [
    {
      ...counter("in use", panel.inUse, { color: colour("blue"), width: 2.2 }),
      text: panel.moment, hovertemplate: "%{y}<br>%{text}", zorder: 1,
    },
    counter(panel.residentName, panel.resident, { color: colour("grey"), width: 1.5 }),
  ];
  if (panel.workers.some(Boolean)) {
    traces.push(counter("workers", panel.workers, { color: colour("violet"), width: 1.5, dash: "dot" }));
  }
  const phases = Object.entries(panel.phases);
  phases.sort(([a], [b]) => (a === "checkpoint") - (b === "checkpoint"));
  traces.push(...phases.map((entry) => phaseTrace(entry, x)));

  const frame = layout(x, y);
  frame.hovermode = "x unified";
  frame.xaxis.anchor = "y2";
  frame.xaxis.range = [x.of(-0.01 * end), x.of(1.01 * end || 1)];
  frame.yaxis.domain = [0.09, 1];
  frame.yaxis2 = { domain: [0, 0.06], range: [-1, 1], visible: false, fixedrange: true };
  // A distant limit would flatten the curves; the caption and the forecast show that one.
  if (panel.limit && panel.limit.total < 1.5 * top) markLimit(frame, panel.limit, y);
  panel.fixes.forEach((fix, index) => {
    const place = { left: fix.time > end / 2, height: 1 - 0.09 * index };
    markMoment(frame, `fix: ${fix.name}`, x.of(fix.time), colour("good"), place);
  });
  panel.restarts.forEach((time) => {
    markMoment(frame, "restart", x.of(time), colour("good"), { left: time > end / 2, height: 0.2 });
  });
  markDeath(frame, panel, x);
  Plotly.react(element, traces, frame, OPTIONS);
}

function markDeath(frame, { death }, x) {
  if (death !== null) markMoment(frame, "out of memory", x.of(death), colour("bad"), { left: true, height: 0.5 });
}

function drawAccount(element, panel) {
  const { time, rows } = panel.account;
  const end = highest(panel.time);
  const x = timeScale(end);
  const y = sizeScale(highest(rows.flatMap((row) => row.sizes)));
  const traces = rows.map(({ key, name, sizes }) => {
    element.className = `mg-account mg-${key}`;
    const tone = getComputedStyle(element).getPropertyValue("--tone").trim();
    return { name, x: time.map(x.of), y: sizes.map(y.of), stackgroup: "all", mode: "none", fillcolor: tone };
  });
  const frame = { ...layout(x, y), hovermode: "x unified" };
  frame.xaxis.range = [x.of(-0.01 * end), x.of(1.01 * end || 1)];
  markDeath(frame, panel, x);
  Plotly.react(element, traces, frame, OPTIONS);
}

function drawForecast(element, { limit, from, reached, plannedEnd }) {
  const x = timeScale(reached);
  const y = sizeScale(limit.total);
  const trace = {
    name: "forecast", mode: "lines+markers", x: [from, reached].map(x.of),
    y: [limit.used, limit.total].map(y.of), line: { color: colour("blue"), width: 2, dash: "dash" },
  };
  const frame = layout(x, y);
  frame.xaxis.range = [x.of(-0.05 * reached), x.of(1.06 * reached)];
  frame.yaxis.range = [0, y.of(1.12 * limit.total)];
  markLimit(frame, limit, y);
  if (plannedEnd !== null && plannedEnd <= 1.06 * reached) {
    const left = plannedEnd > reached / 2;
    markMoment(frame, "planned end", x.of(plannedEnd), colour("grey"), { left, height: left ? 0.15 : 0.8 });
  }
  Plotly.react(element, [trace], frame, OPTIONS);
}

const panels = JSON.parse(document.getElementById("panels").textContent);
const figures = [...document.querySelectorAll(".mg-panel")];
const drawn = new Set();

function draw(figure) {
  const panel = panels[figures.indexOf(figure)];
  drawHistory(figure.querySelector(".mg-history"), panel);
  if (panel.account.time.length > 1) drawAccount(figure.querySelector(".mg-account"), panel);
  if (panel.forecast) drawForecast(figure.querySelector(".mg-forecast"), panel.forecast);
  drawn.add(figure);
}

const nearby = new IntersectionObserver(
  (entries) => entries.filter((e) => e.isIntersecting && !drawn.has(e.target)).forEach((e) => draw(e.target)),
  { rootMargin: "400px" },
);
figures.slice(0, 2).forEach(draw);
figures.forEach((figure) => nearby.observe(figure));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawn.forEach(draw));
addEventListener("beforeprint", () => figures.forEach(draw));
