// Plots what the page has seen. The history lives in the browser's tab, because behind several workers no one server
// process sees every request.

const SPAN = 15 * 60; // seconds of history
const STORE = `wsqueue ${location.pathname}${location.search}`;

let samples = JSON.parse(sessionStorage.getItem(STORE)) ?? [];

function record() {
  const counts = document.getElementById("totals").dataset;
  const sample = Object.fromEntries(Object.entries(counts).map(([name, text]) => [name, Number(text)]));
  samples = [...samples.filter(({ at }) => at > sample.at - SPAN && at < sample.at - 0.5), sample];
  sessionStorage.setItem(STORE, JSON.stringify(samples));
}

// The database counts only what was handled. Whatever else has changed the total has arrived.
function rates() {
  const total = (s) => s.ready + s.delayed + s.running + s.dead + s.handled;
  return samples.slice(1).map((now, index) => {
    const before = samples[index];
    const perSecond = (change) => Math.max(0, change) / (now.at - before.at);
    return { at: now.at, arrived: perSecond(total(now) - total(before)), handled: perSecond(now.handled - before.handled) };
  });
}

function shape(name, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [attribute, value] of Object.entries(attributes)) element.setAttribute(attribute, value);
  element.textContent = text;
  return element;
}

function roundedUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value);
}

function plot(id, points, names) {
  const svg = document.querySelector(`#${id} svg`);
  const [left, right, top, bottom] = [44, svg.clientWidth - 2, 8, svg.clientHeight - 20];
  const end = samples.at(-1).at;
  const span = Math.max(30, end - (points[0]?.at ?? end));
  const most = roundedUp(Math.max(2, ...points.flatMap((point) => names.map((name) => point[name]))));
  const x = (at) => right - ((end - at) / span) * (right - left);
  const y = (value) => bottom - (value / most) * (bottom - top);

  svg.replaceChildren();
  for (const value of [0, most / 2, most]) {
    const label = value.toLocaleString("en", { notation: "compact" });
    svg.append(shape("line", { x1: left, x2: right, y1: y(value), y2: y(value) }));
    svg.append(shape("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, label));
  }
  for (const [at, anchor] of [[end - span, "start"], [end - span / 2, "middle"], [end, "end"]]) {
    const label = `${new Date(at * 1000).toISOString().slice(11, 19)} UTC`;
    svg.append(shape("text", { x: x(at), y: bottom + 16, "text-anchor": anchor }, label));
  }
  const legend = document.querySelector(`#${id} .legend`);
  legend.replaceChildren();
  for (const name of points.length ? names : []) {
    const line = points.map((point) => `${x(point.at)},${y(point[name])}`).join(" ");
    svg.append(shape("polygon", { class: name, points: `${x(points[0].at)},${bottom} ${line} ${right},${bottom}` }));
    svg.append(shape("polyline", { class: name, points: line }));
    const latest = points.at(-1)[name];
    const textContent = `${name} ${latest.toLocaleString("en", { maximumFractionDigits: latest < 10 ? 1 : 0 })}`;
    legend.append(Object.assign(document.createElement("span"), { className: name, textContent }));
  }
}

function draw() {
  plot("backlog", samples, ["ready", "delayed"]);
  plot("rates", rates(), ["arrived", "handled"]);
}

export function updatePlots() {
  if (!document.getElementById("totals")) return;
  record();
  draw();
}

addEventListener("resize", updatePlots);
