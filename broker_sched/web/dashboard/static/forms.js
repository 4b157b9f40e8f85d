// Keeps a selection, the focus and a double click from hitting something else.

const ticks = () => [...document.querySelectorAll("input[type=checkbox][name=ids]")];

// A browser would restore ticks by their position, and the rows may have moved.
for (const box of ticks()) box.checked = history.state?.ticked?.includes(box.value) ?? false;
document.getElementById("all")?.parentElement.removeAttribute("hidden");
document.addEventListener("change", ({ target }) => {
  if (target.id === "all") for (const box of ticks()) box.checked = target.checked;
  const ticked = ticks().filter((box) => box.checked);
  history.replaceState({ ticked: ticked.map((box) => box.value) }, "");
});

// A page from the browser's cache has old rows, spent tickets, and text that was never a filter.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

// The second click may land on the next page, where another button has taken the place.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("form button")) event.preventDefault();
});

// After an action the focus returns to the same row or heading, for those who work by keyboard. Not
// to its button, where a second Enter would undo the action or repeat it.
document.addEventListener("submit", ({ target }) => {
  sessionStorage.focus = target.closest("[data-live]")?.dataset.live ?? "";
});
if (document.getElementById("notice")) {
  const part = document.querySelector(`[data-live="${CSS.escape(sessionStorage.focus ?? "")}"]`);
  const place = part ?? document.getElementById("notice");
  place.tabIndex = -1;
  place.focus();
  sessionStorage.removeItem("focus");
}
