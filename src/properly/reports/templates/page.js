for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => {
    const heading = button.parentElement, body = heading.closest("table").tBodies[0];
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const order = (...rows) => {
      const [a, b] = rows.map((row) => row.cells[heading.cellIndex]);
      if (a.className === "words") return sign * a.textContent.localeCompare(b.textContent);
      // Empty cells go last in both directions.
      return !a.dataset.value - !b.dataset.value || sign * (a.dataset.value - b.dataset.value);
    };
    body.append(...[...body.rows].sort(order));
  });
}
