// Tables whose lines each sum up several rows, and open to them.

const standings = content.standings.map(([shown, ranked, tied, whyNone]) => ({
  rows: shown.map((number) => rows[number]),
  fastest: knownRows[ranked[0]],
  leaders: (tied ? ranked : ranked.slice(0, 1)).map((number) => knownRows[number]),
  second: knownRows[ranked[1]],
  tied,
  none: `none: ${whyNone}`,
}));

function summaryTable() {
  const ofFastest = (column) => through((each) => each.fastest, column);
  const behind = (each) => (each.tied ? "within noise" : `+${(100 * (each.second.us / each.fastest.us - 1)).toFixed(1)}%`);
  const columns = [
    ...[opColumn, caseColumn].map((column) => through((each) => each.rows[0], column)),
    {
      title: "fastest correct",
      className: "name",
      of: (each) => each.leaders.map((row) => row.backend).join(" = ") || each.none,
      show: (each) => (each.fastest ? each.leaders.map((row, index) => [index > 0 && " = ", backendLabel(row.backend)]) : element("span", { className: "faint" }, each.none)),
    },
    ...[...timeColumns, flagsColumn, ...["speedup", "dense_speedup", "mfu", "mbu"].map(measure).map(measureColumn)].map(ofFastest),
    { title: "next", className: "faint", of: (each) => each.second && `${each.second.backend}, ${behind(each)}` },
  ];
  const open = (each) => {
    const others = each.rows.filter((row) => row !== each.fastest);
    if (!each.fastest) return openRows(others);
    return [rowDetails(each.fastest), others.length > 0 && [element("h4", {}, "The other rows of this case"), rowTable([backendColumn], others, resultColumns, true)]];
  };
  const rowsOf = (each) => (each.fastest ? each.leaders : each.rows);
  return table(columns, standings.toSorted((a, b) => !a.fastest - !b.fastest), { pageSize: 15, open, rowsOf });
}

function openRows(some) {
  if (some.length === 1) return rowDetails(some[0]);
  const reason = { title: "reason", className: "code", of: (row) => row.reason };
  return rowTable([caseColumn, backendColumn], some, [{ ...statusColumn, of: (row) => row.status }, measureColumn(latency), flagsColumn, reason]);
}

function linesOf(given) {
  return given.rows.map((cells, index) => ({
    cells: cells.map((number) => content.texts[number]),
    rows: (given.behind[index] ?? []).map((number) => rows[number]),
  }));
}

// One of the tables that arrive as text. Its figures still sort by size.
function textTable(given, classes = {}) {
  const size = (text) => quantity(text.replaceAll(",", "")) || parseFloat(text.replaceAll(",", "")) || 0;
  const columns = given.header.map((title, index) => {
    const [figure, text] = [given.figures.includes(title), (line) => line.cells[index]];
    const of = (line) => (figure && text(line) ? size(text(line)) : text(line));
    const ofFirstRow = given.behind.length > 0 && ["cases", "reason"].includes(title);
    return { title, figure, of, text, ofFirstRow, className: classes[title] ?? (["op", "backend", "verdict"].includes(title) ? "name" : undefined) };
  });
  const open = given.behind.length ? (line) => openRows(line.rows) : null;
  return card(table(columns, linesOf(given), { open, rowsOf: (line) => line.rows }));
}

const VERDICT_CLASSES = { ok: "good", weak: "faint", partly: "faint", "n/a": "faint", missing: "lacking", "on CPU": "lacking" };
const NAMING_COLUMNS = 4;

function matrixTable() {
  const given = content.tables.matrix;
  const meanings = new Map(linesOf(content.tables.totals).map(({ cells }) => [cells[content.tables.totals.header.indexOf("verdict")], cells.at(-1)]));
  const columns = given.header.map((title, index) => {
    const text = (line) => line.cells[index];
    if (index < NAMING_COLUMNS) return { title, className: index ? "" : "name", of: text };
    // A time stands for a cell that is ok.
    const verdict = (line) => (/^\d/.test(text(line)) ? "ok" : text(line));
    const show = (line) => element("span", { className: VERDICT_CLASSES[verdict(line)] ?? "bad", title: `The op ${meanings.get(verdict(line))}` }, text(line));
    return { title, className: "unbroken", of: (line) => (verdict(line) === text(line) ? text(line) : `ok ${text(line)}`), show };
  });
  const open = (line) => openRows(line.rows.toSorted((a, b) => hasFailed(b) - hasFailed(a)));
  return element("div", { className: "card matrix" }, table(columns, linesOf(given), { pageSize: 100, open }));
}
