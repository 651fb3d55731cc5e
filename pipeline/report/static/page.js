const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const filter = document.querySelector("header input");
const models = all(".model");
const openAtFirst = new Set(models.filter((model) => model.open));

filter.hidden = false;
filter.addEventListener("input", () => {
  const wanted = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const row of all("[data-words]")) {
    const words = row.dataset.words.toLowerCase();
    // "verified" must not find what is only partly verified, or unverified.
    row.hidden = !wanted.every((word) => words.includes(word) && (word !== "verified" || !/(un|partly )verified/.test(words)));
  }
  for (const model of models) model.hidden = all(".variant", model).every((row) => row.hidden);
  const found = models.filter((model) => !model.hidden);
  for (const model of found) model.open = openAtFirst.has(model) || (wanted.length > 0 && found.length <= 20);
});

function openLinked() {
  const linked = document.getElementById(decodeURIComponent(location.hash.slice(1)));
  if (!linked) return;
  linked.closest(".model").open = true;
  if (linked.matches(".variant")) linked.querySelector("details").open = true;
  linked.scrollIntoView();
}
addEventListener("hashchange", openLinked);
openLinked();
