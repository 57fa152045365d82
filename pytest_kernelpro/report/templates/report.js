// Sorting, filtering and building sections on demand. The page is complete without it.
const table = document.querySelector("#overview");

function sortBy(header) {
  const direction = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of header.parentElement.children) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
  const words = new Intl.Collator("en", { numeric: true });
  const compare = header.classList.contains("number") ? (a, b) => a - b : words.compare;
  const keyOf = (row) => row.cells[header.cellIndex].dataset.key;
  const rows = [...table.tBodies[0].rows];
  // What was not measured goes last in both directions.
  rows.sort((a, b) => !keyOf(a) - !keyOf(b) || direction * compare(keyOf(a), keyOf(b)));
  table.tBodies[0].append(...rows);
}

function filter() {
  const words = document.querySelector("#filter").value.toLowerCase().split(/\s+/);
  const status = document.querySelector("#status").value;
  const rows = [...table.tBodies[0].rows];
  for (const row of rows) {
    const text = row.textContent.toLowerCase();
    row.hidden = !words.every((word) => text.includes(word)) || (status !== "" && row.dataset.status !== status);
    document.getElementById(row.dataset.section).hidden = row.hidden;
  }
  document.querySelector("#shown").textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length} shown`;
}

// The text is the report's own markup, in which everything from outside is already escaped.
function build(section) {
  const waiting = section.querySelector(":scope > noscript");
  if (waiting) waiting.outerHTML = waiting.textContent;
}

function reveal(hash) {
  const section = document.getElementById(hash.slice(1));
  if (!section?.matches(".test")) return;
  build(section);
  section.open = true;
  section.querySelector("summary").focus({ preventScroll: true });
  section.scrollIntoView();
}

if (table) {
  const controls = document.querySelector(".controls");
  controls.hidden = false;
  controls.addEventListener("input", filter);
  table.addEventListener("click", ({ target }) => {
    if (target.matches("th button")) sortBy(target.parentElement);
    if (target.matches("a")) reveal(target.hash);
  });
  addEventListener("toggle", ({ target }) => build(target), { capture: true });
  addEventListener("hashchange", () => reveal(location.hash));
  reveal(location.hash);
}
