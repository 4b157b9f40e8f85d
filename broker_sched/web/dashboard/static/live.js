// Refreshes each part marked data-live in place. The parts within data-rows are a list, whose rows
// never come, go or move by themselves.

const PAUSE = 2000;
const toggle = document.getElementById("live");
const parts = (root) => [...root.querySelectorAll("[data-live]:not([data-live] *)")];
const rows = (root) => parts(root).filter((part) => part.closest("[data-rows]"));
const order = (root) => JSON.stringify(rows(root).map((row) => row.dataset.live));

const callbacks = {
  // A button under the pointer must not turn into another, as Cancel would into Retry.
  beforeNodeMorphed: (node) => !node.matches?.(".actions:hover"),
  // What the operator has ticked or opened stays, and so does the ticket that makes a form act once.
  beforeAttributeUpdated: (name, element) =>
    !["checked", "open", "tabindex"].includes(name) && element.getAttribute("name") !== "ticket",
};

function update(fresh, isWhole) {
  const byName = new Map(parts(fresh).map((part) => [part.dataset.live, part]));
  for (const part of parts(document)) {
    const next = byName.get(part.dataset.live);
    if (next) {
      Idiomorph.morph(part, document.importNode(next, true), { callbacks });
    } else if (isWhole) {
      part.classList.add("gone");
      for (const control of part.querySelectorAll("button, input")) control.disabled = true;
    }
  }
  if (isWhole) document.getElementById("changed").hidden = order(fresh) === order(document);
  document.dispatchEvent(new Event("refreshed"));
}

function show(label, problem = "") {
  toggle.textContent = toggle.ariaPressed === "true" ? label : "Paused";
  toggle.classList.toggle("stale", label !== "Live");
  const notice = document.getElementById("not-updating");
  notice.hidden = !problem;
  notice.firstElementChild.textContent = problem;
}

async function refresh() {
  const ids = rows(document).flatMap((row) => (row.dataset.id ? [["row", row.dataset.id]] : []));
  const late = setTimeout(show, 2 * PAUSE, "Not updating", "The server is slow to answer.");
  try {
    const answer = await fetch(location.href, {
      method: "POST",
      body: new URLSearchParams(ids),
      headers: { "X-Refresh": "1" },
      signal: AbortSignal.timeout(30000),
    });
    const fresh = new DOMParser().parseFromString(await answer.text(), "text/html");
    const error = fresh.getElementById("error")?.textContent;
    if (fresh.querySelector("input[name=token]")) return show("Logged out", "Your login has ended.");
    if (!error && !(answer.ok && fresh.getElementById("live"))) throw new Error("It is not our page.");
    if (!error && document.getElementById("error")) return location.reload();
    update(fresh, !error);
    if (error) show("Not updating", document.getElementById("error") ? "" : error);
    else show(fresh.querySelector("[data-makes-stale]") ? "Behind" : "Live");
  } catch {
    show("Not updating", "The server does not answer.");
  } finally {
    clearTimeout(late);
  }
}

let timer = null;

async function keepRefreshing() {
  timer = null;
  const began = performance.now();
  if (!document.hidden && toggle.ariaPressed === "true") await refresh();
  // A page that is slow to make must not keep the server busy.
  const took = performance.now() - began;
  timer = setTimeout(keepRefreshing, Math.min(Math.max(PAUSE, 2 * took), 5 * PAUSE));
}

function refreshNow() {
  if (timer === null) return;
  clearTimeout(timer);
  keepRefreshing();
}

if (toggle) {
  toggle.hidden = false;
  toggle.addEventListener("click", () => {
    toggle.ariaPressed = toggle.ariaPressed !== "true";
    show("Not updating");
    refreshNow();
  });
  document.addEventListener("visibilitychange", refreshNow);
  timer = setTimeout(keepRefreshing, PAUSE);
}
