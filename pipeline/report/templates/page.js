const filter = document.getElementById("filter");
const rows = [...document.querySelectorAll("[data-words]")];
filter.hidden = false;
filter.addEventListener("input", () => {
  const wanted = filter.value.toLowerCase().split(/\s+/);
  for (const row of rows) {
    const words = row.dataset.words.toLowerCase();
    row.hidden = !wanted.every((word) => words.includes(word));
  }
});

function openLinkedArtifact() {
  const linked = document.getElementById(decodeURIComponent(location.hash.slice(1)));
  if (linked instanceof HTMLDetailsElement) linked.open = true;
}
addEventListener("hashchange", openLinkedArtifact);
openLinkedArtifact();
