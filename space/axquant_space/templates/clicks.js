// Runs once for each block of HTML. Gradio provides `element` and `trigger`.
element.addEventListener("click", async ({ target }) => {
  const { repo, sort, open, copy } = target.closest("[data-repo], [data-sort], [data-open], [data-copy]")?.dataset ?? {};
  if (repo || sort) trigger("select", { repo, sort });
  if (open) trigger("submit", { tab: open });
  if (copy !== undefined) {
    await navigator.clipboard.writeText(element.querySelector("pre").textContent);
    target.textContent = "Copied";
    setTimeout(() => (target.textContent = "Copy"), 1500);
  }
});
// A touch screen shows no tooltips.
element.addEventListener("pointerover", ({ target }) => {
  if (target.matches(".tokens [title]")) element.querySelector(".readout").textContent = target.title;
});
