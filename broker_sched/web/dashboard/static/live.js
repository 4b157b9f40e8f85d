// Refreshes each part marked data-live in place. Rows never come, go or move by themselves.

const PAUSE = 2000;
const toggle = document.getElementById("live");
const parts = (root) => [...root.querySelectorAll("[data-live]")];
const rows = (root) =>
  [...root.querySelectorAll("main > [data-list] [data-live], main > * > [data-list] [data-live]")]
    .map((row) => row.dataset.live)
    .join();

function isInUse(part) {
  const selection = getSelection();
  return (
    (!selection.isCollapsed && selection.containsNode(part, true)) ||
    part.querySelector(":focus-visible, input:checked, a:active, button:active")
  );
}

function update(fresh) {
  const byName = new Map(parts(fresh).map((part) => [part.dataset.live, part]));
  document.getElementById("changed").hidden = rows(fresh) === rows(document);
  for (const part of parts(document)) {
    const next = byName.get(part.dataset.live);
    if (!next || isInUse(part)) continue;
    for (const details of next.querySelectorAll("details")) {
      details.open = document.getElementById(details.id)?.open ?? details.open;
    }
    if (!next.isEqualNode(part)) part.replaceWith(next.cloneNode(true));
  }
}

async function refresh() {
  if (!document.hidden && toggle.ariaPressed === "true") {
    const options = { headers: { "X-Refresh": "1" }, signal: AbortSignal.timeout(15000) };
    const answer = await fetch(location.href, options).catch(() => null);
    const text = answer?.ok && !answer.redirected && (await answer.text().catch(() => null));
    toggle.textContent = text ? "Live" : "Not updating";
    toggle.classList.toggle("stale", !text);
    if (text) update(new DOMParser().parseFromString(text, "text/html"));
  }
  setTimeout(refresh, PAUSE);
}

if (toggle && !location.pathname.startsWith("/do/") && !document.querySelector("[role=alert]")) {
  toggle.hidden = false;
  toggle.addEventListener("click", () => {
    toggle.ariaPressed = toggle.ariaPressed !== "true";
    toggle.textContent = toggle.ariaPressed === "true" ? "Live" : "Paused";
  });
  setTimeout(refresh, PAUSE);
}

document.getElementById("all")?.addEventListener("change", ({ target }) => {
  for (const box of document.getElementsByName("ids")) box.checked = target.checked;
});
