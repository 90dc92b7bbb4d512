// Filters each table of paired layers. A row stays if it has every word that was typed.
for (const pairs of document.querySelectorAll(".pairs")) {
  const search = pairs.querySelector("[type=search]");
  const onlyDiffering = pairs.querySelector("[type=checkbox]");
  const rows = [...pairs.querySelectorAll("tbody tr")];

  const filter = () => {
    const words = search.value.toLowerCase().split(/\s+/);
    for (const row of rows) {
      const text = row.dataset.words.toLowerCase();
      const isWanted = !onlyDiffering.checked || "differs" in row.dataset;
      row.hidden = !(isWanted && words.every((word) => text.includes(word)));
    }
    const shown = rows.filter((row) => !row.hidden).length;
    pairs.querySelector("output").value = `${shown} of ${rows.length} pairs`;
  };

  // A dot in a chart links to its row, which the filter must not hide.
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a");
    if (link && pairs.querySelector(link.getAttribute("href"))?.hidden) {
      search.value = "";
      onlyDiffering.checked = false;
      filter();
    }
  });
  pairs.addEventListener("input", filter);
  pairs.querySelector(".filter").hidden = false;
  filter();
}
