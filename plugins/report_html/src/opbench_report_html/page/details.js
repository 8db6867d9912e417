// All that is known of one row.

const MOST_SAMPLES_DRAWN = 600;

let packedDetails = null;

function detailsOf(row) {
  packedDetails ??= JSON.parse(document.getElementById("details").textContent);
  const named = (names, values) => Object.fromEntries(names.map((name, index) => [name, values?.[index]]));
  const { columns, fields } = packedDetails;
  const known = named(columns, packedDetails.rows[row.number]);
  for (const part of ["timing", "check", "work"]) known[part] = named(fields[part], known[part]);
  known.launches = known.launches.map(([name, values]) => ({ name: content.texts[name], ...named(fields.launch, values) }));
  const bytes = new DataView(Uint8Array.from(atob(known.samples), (letter) => letter.charCodeAt(0)).buffer);
  known.samples = Array.from({ length: bytes.byteLength / 4 }, (_, index) => bytes.getFloat32(4 * index, true)).filter(Number.isFinite);
  return known;
}

// A figure that is not finite arrives as text.
function said(value, format) {
  return typeof value === "number" ? format(value) : value;
}

// `facts` are a name, a value and perhaps a class. Those without a value are left out, and so is a block of none.
function block(title, facts, ...more) {
  const given = facts.filter(([, value]) => !isEmpty(value) && value !== false);
  if (!given.length && !more.some(Boolean)) return null;
  const list = element("dl", {}, given.map(([name, value, className = ""]) => [element("dt", {}, name), element("dd", { className }, value)]));
  return element("div", { className: "block" }, element("h4", {}, title), list, more);
}

function wide(made) {
  made?.classList.add("whole");
  return made;
}

function rowDetails(row) {
  const known = detailsOf(row);
  return element(
    "div",
    { className: "details" },
    wide(block("Flags", row.flags.map((flag) => [flag, flagMeanings.get(flag) ?? "no description is known"]))),
    wide(outcomeBlock(row, known)),
    timeBlock(row, known),
    speedBlock(row, known),
    samplesBlock(known),
    checkBlock(row, known),
    wide(kernelBlock(known)),
    wide(block("Limits", known.limits.map(([hazard, text]) => [hazard, content.texts[text], "code"]))),
    wide(row.trend ? block("History", [], trendDetails(row.trend)) : null),
    configurationBlock(row, known),
    runBlock(row, known),
  );
}

function outcomeBlock(row, { check, hazard }) {
  if (row.status === "ok" && !row.reason) return null;
  return block("Outcome", [
    ["status", row.status, hasFailed(row) ? "bad" : ""],
    ["reason", row.reason, "code"],
    ["hazard", hazard],
    ["output", check.output],
    ["wrong values", said(check.bad_count, formats.count)],
    ["first at", check.first_bad_index && `[${check.first_bad_index.join(", ")}]`],
    ["place", check.place],
    ["pattern", check.pattern],
  ]);
}

function timeBlock(row, { timing, compileSec }) {
  const time = (value) => said(value, formats.time);
  const scope = row.keys.get("scope");
  return block("Times", [
    [scope === "kernel_only" ? "kernel" : "time", row.us !== null && time(row.us) + (row.low === null || row.high === null ? "" : ` (95%: ${time(row.low)} to ${time(row.high)})`)],
    ["launch", row.hostUs !== null && `${time(row.hostUs)} on the host`],
    ["eager", row.eagerUs !== null && `${time(row.eagerUs)} a call in a plain loop`],
    ["mean", time(timing.mean_us)],
    ["range", !isEmpty(timing.min_us) && !isEmpty(timing.max_us) && `${time(timing.min_us)} to ${time(timing.max_us)}`],
    ["p90", time(timing.p90_us)],
    ["timer", row.timer && row.timer + (timing.tick_us ? `, in steps of ${time(timing.tick_us)}` : "")],
    ["clock", timing.clock_start_mhz ? `${timing.clock_start_mhz} MHz, then ${timing.clock_end_mhz ?? "unknown"}` : null],
    ["throttled by", timing.throttle?.join(", ")],
    ["compiling", said(compileSec, (seconds) => formats.time(seconds * 1e6))],
  ]);
}

function speedBlock(row, { work, timing, bound }) {
  const figure = (what) => (isClamped(row, what) ? clampSentence(row, what) : said(what.of(row), what.format));
  return block("Speed and work", [
    ...measures.map((what) => [what.title, figure(what)]),
    ["limited by", content.texts[bound]],
    ["FLOPs", said(work.flops, formats.count)],
    ["read", said(work.read_bytes, formats.bytes)],
    ["written", said(work.write_bytes, formats.bytes)],
    ["peak memory", said(timing.peak_memory_bytes, formats.bytes)],
  ]);
}

function checkBlock(row, { check, lacking, published }) {
  const errors = (largest, mean) => !isEmpty(largest) && `at most ${said(largest, formats.error)}${isEmpty(mean) ? "" : `, mean ${said(mean, formats.error)}`}`;
  return block("Check", [
    ["verdict", isEmpty(check.passed) ? row.status === "ok" && "not checked" : check.passed ? "passed" : "failed"],
    ["weakened by", content.texts[lacking]],
    ["absolute error", errors(check.max_abs_error, check.mean_abs_error)],
    ["relative error", errors(check.max_rel_error, check.mean_rel_error)],
    ["tier error", said(row.tierError, (error) => `${formats.error(error)} from the dense result, which the check does not count`)],
    ["note", check.note],
    ["published rule", content.texts[published]],
  ]);
}

function samplesBlock({ samples, rounds }) {
  const medians = ["round medians", rounds.length > 1 && rounds.map((each) => said(each, formats.time)).join(", ")];
  if (!samples.length) return block("Samples", [medians]);
  const [low, high] = [samples.reduce((a, b) => Math.min(a, b)), samples.reduce((a, b) => Math.max(a, b))];
  const some = thinned(samples, MOST_SAMPLES_DRAWN);
  const y = (value) => (high > low ? 80 - (72 * (value - low)) / (high - low) : 44);
  const points = some.map((value, index) => drawing("circle", { cx: 68 + (228 * (index + 0.5)) / some.length, cy: y(value), r: 2 }));
  const levels = distinct([high, low]).map((value) => [
    drawing("path", { d: `M66 ${y(value)}H298`, stroke: "#ccd3dc" }),
    drawing("text", { x: 60, y: y(value) + 4, "text-anchor": "end" }, formats.time(value)),
  ]);
  const picture = drawing("svg", { class: "samples", viewBox: "0 0 300 88", role: "img", "aria-label": "The samples in the order taken" }, levels.flat(), points);
  const values = element("p", { className: "code" }, samples.map((value) => Number(value.toPrecision(7))).join(" "));
  return block("Samples", [medians], picture, element("details", {}, element("summary", {}, `${counted(samples.length, "sample")} in order, in µs`), values));
}

function kernelBlock({ launches, kernels }) {
  const name = { title: "kernel", className: "code", of: (each) => each.name };
  const figure = (title, field, format) => ({ title, figure: true, of: (each) => each[field], format: (value) => said(value, format) });
  const shape = (field) => ({ title: field, figure: true, of: (each) => each[field].join("×").replace(/(×1)+$/, "") });
  const counts = kernels.map(([text, count]) => ({ name: content.texts[text], count }));
  const columns = [
    name,
    figure("start", "start_us", formats.time),
    figure("time", "duration_us", formats.time),
    shape("grid"),
    shape("block"),
    figure("registers", "registers", String),
    figure("local", "local_bytes", formats.bytes),
    figure("shared", "shared_bytes", formats.bytes),
    figure("cores", "core_share", formats.share),
  ];
  // A row keeps only a call's first launches, and older rows only their counts.
  const unlisted = Math.round(counts.reduce((sum, each) => sum + each.count, 0)) > launches.length;
  const options = { plain: true, pageSize: 32 };
  const totals = unlisted && table([name, figure("launches a call", "count", formats.count)], counts, options);
  return block("Kernels", [], launches.length > 0 && table(columns, launches, options), totals);
}

function configurationBlock(row, { config, settings, extra, code }) {
  return block("Configuration", [
    ["op", row.op.name],
    ["case", keysText(row.keys), "code"],
    ["backend", row.backend],
    ["config", content.texts[config], "code"],
    ["settings", content.texts[settings], "code"],
    ["recorded", content.texts[extra], "code"],
    ["code hash", content.texts[code], "code"],
  ]);
}

function runBlock(row, { time, tflopsSource, gbpsSource }) {
  const { origin } = row;
  const peak = (value, unit, source) => value && `${formats.plain(value)} ${unit}${content.texts[source] ? ` (${content.texts[source]})` : ""}`;
  const versions = origin.versions && element("details", {}, element("summary", {}, "drivers and packages"), element("p", { className: "code" }, origin.versions));
  return block("Run", [
    ["id", origin.id ?? "not recorded", "code"],
    ["folder", origin.folder, "code"],
    ["commit", origin.commit ?? "not recorded", "code"],
    ["command", origin.command, "code"],
    ["started", origin.started],
    ["measured", time],
    ["compute peak", peak(row.peakTflops, "TFLOP/s", tflopsSource)],
    ["memory peak", peak(row.peakGbps, "GB/s", gbpsSource)],
    ["precision", origin.precision, "code"],
    ["versions", versions],
  ]);
}
