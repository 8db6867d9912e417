// A table that sorts, filters, shows a page at a time, and opens its lines.
//
// A column has a `title` and `of(item)`, whose value it sorts by. It may have `format(value)` or `text(item)` for its
// text, `show(item)` for anything richer, `explain(item)` for sentences under the table, `hint`, `className`, and
// `figure` to align right. Empty columns are left out.
//
// `open(item)` gives what a line opens to, and `rowsOf(item)` the rows by which the filter also finds it.

const FILTER_FROM_ROWS = 2;
const NAMING_CELLS = 3;
const MOST_COLUMNS_PRINTED_WHOLE = 16;

function table(allColumns, items, { pageSize = 25, open = null, rowsOf = () => [], plain = false } = {}) {
  const columns = allColumns.filter((column) => items.some((item) => !isEmpty(column.of(item))));
  const textOf = (column, item) => (isEmpty(column.of(item)) ? "" : (column.text?.(item) ?? (column.format ?? String)(column.of(item))));
  const classOf = (column) => (column.figure ? "figure" : "");
  const byTitle = new Map(columns.map((column) => [column.title.toLowerCase(), column]));
  const [searched, opened] = [new Map(), new Map()];
  let [ordered, shown, page] = [items, items, 0];

  const [body, notes] = [element("tbody"), element("div", { className: "explained" })];
  const count = element("span", { className: "count", role: "status" });
  // A disabled button would drop the keyboard's focus, so these only say that they are.
  const turner = (text, step) => element("button", { onclick: (event) => event.target.ariaDisabled !== "true" && draw(page + step) }, text);
  const [previous, next] = [turner("Previous", -1), turner("Next", 1)];
  const placeholder = items.some((item) => rowsOf(item).length) ? "Filter: words, M=8, speedup<1" : "Filter";
  const search = element("input", { type: "search", placeholder, title: FILTER_HINT, ariaLabel: "Filter", oninput: filter });
  const headers = columns.map((column, index) =>
    element("th", { className: classOf(column) }, element("button", { title: column.hint ?? "", onclick: () => sort(index) }, column.title)),
  );

  function sort(index) {
    const sign = headers[index].ariaSort === "ascending" ? -1 : 1;
    headers.forEach((header) => header.removeAttribute("aria-sort"));
    headers[index].ariaSort = sign > 0 ? "ascending" : "descending";
    const valued = ordered.map((item) => [columns[index].of(item), item]);
    valued.sort(([a], [b]) => isEmpty(a) - isEmpty(b) || (isEmpty(a) ? 0 : sign * compare(a, b)));
    ordered = valued.map(([, item]) => item);
    filter();
  }

  function filter() {
    const tests = filterTests(search.value);
    shown = tests.length ? ordered.filter((item) => subjectsOf(item).some((subject) => tests.every((test) => test(subject)))) : ordered;
    draw(0);
  }

  function subjectsOf(item) {
    if (searched.has(item)) return searched.get(item);
    const behind = rowsOf(item);
    // A line of several rows names the case of its first, which must not answer for the others.
    const own = columns.filter((column) => !(column.ofFirstRow && behind.length));
    const text = own.map((column) => textOf(column, item)).join(" ").toLowerCase();
    const cell = (name) => byTitle.get(name.toLowerCase())?.of(item);
    const subjects = behind.map((row) => ({ text: `${text} ${rowText(row)}`, valueOf: (name) => rowValue(row, name) ?? cell(name) }));
    return searched.set(item, subjects.length ? subjects : [{ text, valueOf: cell }]).get(item);
  }

  function toggle(item, line) {
    if (opened.has(item)) {
      releaseCharts(opened.get(item));
      opened.get(item).remove();
      opened.delete(item);
    } else {
      const cell = element("td", { colSpan: columns.length + 1 }, element("div", { className: "inside" }, open(item)));
      line.after(opened.set(item, element("tr", { className: "opened" }, cell)).get(item));
    }
    line.querySelector("button").ariaExpanded = String(opened.has(item));
  }

  function linesOf(item) {
    const cells = columns.map((column) => {
      const cell = element("td", { className: column.className ?? classOf(column) }, !isEmpty(column.of(item)) && (column.show?.(item) ?? textOf(column, item)));
      cell.dataset.title = column.title;
      return cell;
    });
    if (!open) return [element("tr", {}, cells)];
    const name = cells.slice(0, NAMING_CELLS).map((cell) => cell.textContent).join(" ");
    const opener = element("td", { className: "opener" }, element("button", { ariaLabel: `Details of ${name}`, ariaExpanded: String(opened.has(item)) }));
    const line = element("tr", { className: "opens" }, opener, cells);
    // Dragging over a line selects its text, and does not open it.
    line.onclick = (event) => (event.target.closest("button") || getSelection().isCollapsed) && toggle(item, line);
    return opened.has(item) ? [line, opened.get(item)] : [line];
  }

  function draw(number, size = pageSize) {
    page = number;
    const [start, end] = size === pageSize ? [page * size, Math.min((page + 1) * size, shown.length)] : [0, shown.length];
    const some = shown.slice(start, end);
    body.replaceChildren();
    for (const item of some) body.append(...linesOf(item));
    notes.replaceChildren(...distinct(columns.flatMap((column) => (column.explain ? some.flatMap(column.explain) : []))).map(note));
    count.textContent = shown.length ? `${formats.count(start + 1)}–${formats.count(end)} of ${formats.count(shown.length)}` : "no rows";
    previous.ariaDisabled = String(page === 0);
    next.ariaDisabled = String(end === shown.length);
  }

  draw(0);
  const head = element("thead", {}, element("tr", {}, open && element("td", { className: "opener" }), headers));
  return element(
    "div",
    { className: columns.length > MOST_COLUMNS_PRINTED_WHOLE ? "table wide" : "table", showAll: (all) => draw(page, all ? Infinity : pageSize) },
    items.length >= (plain ? pageSize + 1 : FILTER_FROM_ROWS) && element("div", { className: "controls" }, search, count, items.length > pageSize && [previous, next]),
    element("div", { className: plain || items.length < FILTER_FROM_ROWS ? "scroll plain" : "scroll" }, element("table", {}, head, body)),
    notes,
  );
}
