// The columns that tables of rows share.

const HINTS = new Map([
  ["time", "The median time of a call, in the row's scope"],
  ["launch", "The host's time to launch a call. A sealed row's is higher than a loop's"],
  ["eager", "The time of a call in a plain loop, where launching and the device's work overlap"],
]);

function flagSentence(flag) {
  return flagMeanings.has(flag) ? `${flag}: ${flagMeanings.get(flag)}.` : flag;
}

// MFU and MBU stop at 100%, which hides by how much a peak was passed.
function clampSentence(row, what) {
  const [rate, peak] = what.name === "mfu" ? [metricOf(row, "tflops"), row.peakTflops] : [metricOf(row, "gbps"), row.peakGbps];
  return `${what.title} stops at 100%: this row reached ${rate && peak ? formats.share(rate / peak) : "at least 100%"} of the peak.`;
}

function isClamped(row, what) {
  return Boolean(what.share) && what.of(row) >= 1;
}

function measureColumn(what) {
  return {
    title: what.title,
    hint: HINTS.get(what.title) ?? what.long,
    figure: true,
    of: what.of,
    format: what.format,
    show: (row) => (isClamped(row, what) ? element("abbr", { title: clampSentence(row, what) }, what.format(1)) : null),
    explain: (row) => (isClamped(row, what) ? ["≥100%: the row passed the peak, where MFU and MBU stop. Open it to see by how much."] : []),
  };
}

// A column of rows, for a table whose items each stand for a row, or for none.
function through(rowOf, column) {
  const lifted = (read, absent) => read && ((item) => (rowOf(item) ? read(rowOf(item)) : absent));
  return { ...column, of: lifted(column.of, null), show: lifted(column.show, null), explain: lifted(column.explain, []) };
}

function halfWidth(row) {
  return row.low === null ? null : (row.high - row.low) / 2 / row.us;
}

const opColumn = { title: "op", className: "name", of: (row) => row.op.name };
const caseColumn = { title: "case", className: "case", of: caseText };
const backendColumn = { title: "backend", className: "name", of: (row) => row.backend, show: (row) => backendLabel(row.backend) };
const intervalColumn = { title: "±", hint: "Half the time's 95% interval", figure: true, format: formats.share, of: halfWidth };
const timeColumns = [measureColumn(latency), intervalColumn, measureColumn(launchTime), measureColumn(eagerTime)];

const statusColumn = {
  title: "status",
  of: (row) => (row.status === "ok" ? null : row.status),
  show: (row) => element("span", { className: hasFailed(row) ? "bad" : "faint" }, row.status),
};

const flagsColumn = {
  title: "flags",
  className: "flags",
  of: (row) => row.flags.join(", "),
  show: (row) => row.flags.map((flag) => [element("abbr", { className: "flag", title: flagSentence(flag) }, flag), " "]),
  explain: (row) => row.flags.filter((flag) => flagMeanings.has(flag)).map(flagSentence),
};

// What a reader needs first stands first, where no window is too narrow for it.
const resultColumns = [
  statusColumn,
  ...timeColumns,
  flagsColumn,
  ...measures.toSorted((a, b) => Boolean(a.rate) - Boolean(b.rate) || Boolean(b.share) - Boolean(a.share)).map(measureColumn),
  { title: "error", hint: "The largest relative error", figure: true, format: formats.error, of: (row) => row.error },
  { title: "tier error", hint: "What quantisation or sparsity changes, relative to the dense result", figure: true, format: formats.error, of: (row) => row.tierError },
];

function rowTable(naming, some, others = resultColumns, plain = false) {
  return table([...naming, ...others], some, { open: rowDetails, rowsOf: (row) => [row], plain });
}
