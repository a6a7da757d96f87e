// Keeps the page current, says so when it is not, and sends its actions without leaving it.

import { updatePlots } from "./plots.js";

// In milliseconds. An outage shows after at most PULSE + SILENT.
const PULSE = 1000;
const SILENT = 3000;
const DOUBLE_CLICK = 600;

const byId = (id) => document.getElementById(id);
const root = new URL(".", import.meta.url);
let loading = null; // the AbortController of the refresh that is under way
let refreshAt = performance.now() + PULSE;

function markStale(reason) {
  const updated = byId("updated")?.textContent;
  byId("stale").hidden = !document.body.classList.toggle("stale", Boolean(reason));
  const text = `${updated ? `Not current: this is from ${updated}.` : "Waiting for the database."} ${reason}`;
  if (byId("stale").textContent !== text) byId("stale").textContent = text; // or a screen reader would repeat it
}

// A section stays as it is while its text is selected, and says so.
function held(node, updated) {
  const selection = getSelection();
  if (!node.matches?.("section, #problems") || selection.isCollapsed || !selection.containsNode(node, true)) return false;
  node.dataset.held ??= `Held while text is selected, since ${updated}`;
  return true;
}

function patch(page) {
  const focused = document.activeElement;
  const updated = byId("updated")?.textContent;
  Idiomorph.morph(byId("content"), page.getElementById("content"), {
    callbacks: {
      // An open confirmation goes on meaning the dead letters that it was opened for.
      beforeNodeMorphed: (old) => !old.matches?.("[data-static], details.confirm[open]") && !held(old, updated),
      beforeNodeRemoved: (old) => !held(old, updated),
      beforeAttributeUpdated: (name) => name !== "open",
    },
  });
  if (document.activeElement !== focused) focused.focus({ preventScroll: true }); // it may have been moved
  document.title = page.title;
  updatePlots();
}

async function refresh() {
  loading?.abort();
  const mine = (loading = new AbortController());
  const began = performance.now();
  const slow = setTimeout(() => loading === mine && markStale("The database is slow to answer."), SILENT - 500);
  try {
    const response = await fetch(location.href, { signal: mine.signal });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (!page.querySelector("#stale ~ #content")) throw new Error("The server refused; reload the page.");
    if (response.status === 503) throw new Error(page.getElementById("refusal").textContent);
    patch(page);
    markStale("");
    // A large backlog is slow to count, and watching it should not add much to the database's load.
    refreshAt = performance.now() + Math.min(10 * PULSE, Math.max(PULSE, 8 * (performance.now() - began)));
  } catch (error) {
    if (!mine.signal.aborted) markStale(error.message);
  } finally {
    clearTimeout(slow);
    if (loading === mine) loading = null;
  }
}

// Asks every second whether the database answers, which is cheap, and refreshes when that is due.
async function pulse() {
  try {
    if (document.hidden) throw new Error("The tab was in the background.");
    const response = await fetch(new URL("ping", root), { signal: AbortSignal.timeout(SILENT) });
    if (!response.ok) throw new Error(response.status === 503 ? await response.text() : "The server refused; reload the page.");
    if (!loading && (performance.now() >= refreshAt || !byId("stale").hidden)) refresh();
  } catch (error) {
    loading?.abort();
    markStale(error instanceof TypeError || error.name === "TimeoutError" ? "The server does not answer." : error.message);
  }
  setTimeout(pulse, PULSE);
}

function report(text, tone) {
  Object.assign(byId("outcome"), { textContent: text, className: `notice ${tone}`, hidden: false });
}

// After an action another button may stand where this one stood, so none works until a double click would be over.
async function act(form) {
  if (document.body.classList.contains("busy")) return;
  document.body.classList.add("busy");
  report("Working…", "faint");
  try {
    const response = await fetch(root, { method: "POST", body: new URLSearchParams(new FormData(form)) });
    const ours = response.headers.get("Content-Type")?.startsWith("text/plain");
    report(ours ? await response.text() : "The server refused; reload the page.", ours && response.ok ? "handled" : "bad");
  } catch {
    report("The server did not answer, so the action may or may not have been done.", "bad");
  }
  form.closest("details.confirm")?.removeAttribute("open");
  getSelection().removeAllRanges(); // a double click may have selected text, which would hold the section
  await refresh();
  setTimeout(() => document.body.classList.remove("busy"), DOUBLE_CLICK);
}

addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  event.preventDefault();
  act(event.target);
});
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("button, .confirm summary")) event.preventDefault();
  if (event.target.id === "outcome") event.target.hidden = true;
});

updatePlots();
setTimeout(pulse, PULSE);
