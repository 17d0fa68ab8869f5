// Polls status.json and draws it. Text only ever becomes text nodes: names come from clients.
"use strict";

const POLL_MS = 1000;
const STEP_SECONDS = 5;
const KEPT_SECONDS = 900;
const SVG = "http://www.w3.org/2000/svg";
const TIERS = [["RAM", "ram"], ["SSD", "ssd"], ["peers", "remote"]];

function scaled(value, step, units) {
  let unit = 0;
  while (value >= step && unit < units.length - 1) { value /= step; unit++; }
  return `${Number(value.toPrecision(value < 1000 ? 3 : 4))}${units[unit]}`;
}
const count = (n) => scaled(n, 1000, ["", "\u00a0k", "\u00a0M", "\u00a0G"]);
const bytes = (n) => scaled(n, 1024, [" B", " KiB", " MiB", " GiB", " TiB"]);
const time = (s) => scaled(s * 1e6, 1000, [" µs", " ms", " s"]);
const percent = (share) => `${Math.round(share * 100)}%`;
const age = (s) => s < 7200 ? scaled(Math.round(s), 60, [" s", " min"]) : `${Math.round(s / 3600)} h`;
const spent = (s) => s < 1 ? time(s) : s < 3600 ? scaled(s, 60, [" s", " min"]) : `${count(s / 3600)} h`;
const ratio = (part, whole) => (whole ? part / whole : null);
const shown = (value, format) => (value == null ? "–" : format(value));
const readHits = (stats) => stats.ram_hits + stats.ssd_hits + stats.remote_hits;

const ssdState = (stats) => words(stats.ssd_state);
const hitShare = (hits, misses) => ratio(hits, hits + misses);
const hitRatio = ({ stats }, before) =>
  hitShare(stats.hit_tokens - before.stats.hit_tokens, stats.miss_tokens - before.stats.miss_tokens);

const CAUSES = {
  never_seen: "new to this node",
  evicted: "lost for lack of room",
  guest: "it only borrowed its RAM, and a peer may hold it",
  tenant_limit: "its tenant was at its limit",
  expired: "past its time to live",
  cleared: "removed by a clear",
  damaged: "lost when the SSD failed",
  other_scope: "held, but under other settings",
  incomplete: "held for only some ranks or KV groups",
  too_slow: "held, but quicker to recompute",
  load_failed: "matched, and then not loaded",
  not_cacheable: "the connector left it uncached",
  daemon_away: "the daemon did not answer",
};
const LOSSES = {
  ram_full: "RAM was full, and there is no SSD tier",
  ssd_too_slow: "its RAM was needed before the SSD had written it",
  ssd_full: "the SSD was full",
  ssd_failed: "the SSD could not write it or read it back",
  broken_chain: "of no use without an earlier block",
  expired: "past its time to live",
  cleared: "removed by a clear",
};
const lostToSsd = ({ lost_bytes: lost }) => lost.ssd_too_slow + lost.ssd_failed;
const words = (name) => name.replaceAll("_", " ").replace(/^(ssd|ram)\b/, (tier) => tier.toUpperCase());
const why = ({ cause, lost_seconds_ago: lost, detail }) =>
  (words(cause) || "nothing missing") + (lost == null ? "" : ` ${age(lost)} earlier`) + (detail && `: ${detail}`);
const matchedIn = ({ tiers }) =>
  TIERS.filter(([, tier]) => tiers[tier]).map(([name, tier]) => `${name} ${count(tiers[tier])}`).join(", ") || null;

function p99(tier) {
  return (now, before) => {
    const counts = now.latency.counts[tier].map((n, i) => n - before.latency.counts[tier][i]);
    let left = 0.99 * counts.reduce((a, b) => a + b);
    const bounds = now.latency.bounds_seconds;
    return left ? bounds[counts.findIndex((n) => (left -= n) <= 0)] ?? bounds.at(-1) : null;
  };
}

const rate = (total) => (now, before) =>
  (total(now.stats) - total(before.stats)) / (now.uptime_seconds - before.uptime_seconds);
const fill = (tier) => ({ stats }) => ratio(stats[`${tier}_used_bytes`], stats[`${tier}_cap_bytes`]);

const CHARTS = [
  { title: "Hit ratio", format: percent, top: 1, series: [["of the tokens that engines lacked", hitRatio]] },
  { title: "Tokens a second", format: count, series: [["saved", rate((stats) => stats.tokens_saved)], ["missed", rate((stats) => stats.miss_tokens)]] },
  { title: "Tier occupancy", format: percent, top: 1, isLevel: true, series: [["RAM", fill("ram")], ["SSD", fill("ssd")],
    ["usable, of what is held", ({ stats }) => ratio(stats.usable_bytes, stats.held_bytes)]] },
  { title: "Read latency, 99% of calls within", format: time, series: TIERS.map(([name, tier]) => [name, p99(tier)]) },
  {
    title: "Traffic, blocks a second",
    format: count,
    series: [
      ["read", rate(readHits)],
      ["stored", rate((stats) => stats.puts)],
      ["spilled", rate((stats) => stats.spills)],
      ["from peers", rate((stats) => stats.peer_hits)],
    ],
  },
  {
    title: "Bytes a second",
    format: bytes,
    series: [
      ["put", rate((stats) => stats.bytes_put)],
      ["written to the SSD", rate((stats) => stats.bytes_written)],
      ["lost to a slow or failed SSD", rate(lostToSsd)],
    ],
  },
];

// A column is a heading, a field or a function of the row, and a format unless it is text.
const CAUSE_TABLE = ["Why requests matched no more", "No request has missed yet.", [
  ["Cause", (row) => words(row.cause)], ["Meaning", (row) => CAUSES[row.cause]],
  ["Requests", "requests", count], ["Tokens computed", "tokens", count]]];
const LOSS_TABLE = ["Why blocks were lost", "No block has been lost yet.", [
  ["Cause", (row) => words(row.cause)], ["Meaning", (row) => LOSSES[row.cause]],
  ["Lost", "size", bytes], ["Of all put", "share", percent]]];
const lossesOf = ({ lost_bytes: lost, bytes_put: put }) => Object.entries(lost)
  .filter(([, size]) => size).sort((a, b) => b[1] - a[1]).map(([cause, size]) => ({ cause, size, share: ratio(size, put) }));
const TABLES = {
  requests: ["Latest requests", "No engine has looked up a request yet.", [
    ["Ago", "age_seconds", age], ["Id", (row) => row.id || null], ["Engine", "engine"], ["Tokens", "tokens", count],
    ["Engine's own", "engine_tokens", count], ["Loaded", "loaded_tokens", count], ["Matched in", matchedIn], ["Why no more", why]]],
  engines: ["Savings", "No engine has looked up a request yet.", [
    ["Engine", "engine"], ["Model", (row) => row.model || null], ["Tenant", (row) => row.tenant || null],
    ["Hit ratio", (row) => hitShare(row.hit_tokens, row.miss_tokens), percent], ["Tokens saved", "tokens_saved", count],
    ["Prefill saved", (row) => row.prefill_seconds_saved || null, spent]]],
  models: ["Models", "No engine has stored a block yet.", [
    ["Model", "model"], ["Blocks", "blocks", count], ["Hits", "hits", count],
    ["Tokens saved", "tokens_saved", count]]],
  clients: ["Clients", "No engine is connected.", [
    ["Engine", (row) => row.engine || null], ["Program", "name"], ["Process", "pid", String], ["Hits", "hits", count], ["Misses", "misses", count],
    ["On GPU", "gpu_blocks", count], ["Pinned", "pinned_bytes", bytes]]],
  peers: ["Peers", "This node has no peers.", [
    ["Node", "node_id"], ["Address", "endpoint"], ["State", "state"], ["Blocks", "blocks", count],
    ["Round trip", "latency_seconds", time], ["Delivers", "bytes_per_sec", (n) => (n ? `${bytes(n)}/s` : "–")]]],
};

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, kind, ...children) => filled(document.createElement(tag), { class: kind }, children);
const svg = (tag, attributes, ...children) => filled(document.createElementNS(SVG, tag), attributes, children);
const card = (title, ...children) => html("div", "card", html("h2", "", title), ...children);

const gridLines = (highest, format, y, left, right) => [0, highest / 2, highest].flatMap((value) => [
  svg("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
  svg("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, value ? format(value) : "0")]);

function drawChart({ title, format, top, isLevel, series }, history) {
  const [width, height, left, above, below] = [580, 130, 56, 8, 18];
  const end = history.at(-1).uptime_seconds;
  const span = Math.max(30, end - history[0].uptime_seconds);
  const lines = series.map(([, measure]) =>
    history.map((now, i) => [now.uptime_seconds, i || isLevel ? measure(now, history[i - 1]) : null]));
  const highest = top ?? (Math.max(0, ...lines.flat().map(([, value]) => value ?? 0)) || 1);
  const x = (seconds) => left + (width - left - 2) * (1 - (end - seconds) / span);
  const y = (value) => above + (height - above - below) * (1 - value / highest);
  const trace = (points) => points.map(([seconds, value], i) =>
    value == null ? "" : `${points[i - 1]?.[1] == null ? "M" : "L"}${x(seconds)} ${y(value)}h0`).join("");
  const picture = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title },
    ...gridLines(highest, format, y, left, width),
    svg("text", { x: left, y: height - 2 }, `${age(span)} ago`),
    svg("text", { x: width, y: height - 2, "text-anchor": "end" }, "now"),
    ...lines.map((points, i) => svg("path", { class: `series-${i}`, d: trace(points) })));
  const legend = series.map(([name], i) =>
    html("span", `series-${i}`, `● ${name} ${shown(lines[i].at(-1)?.[1], format)}`));
  return card(title, html("div", "legend", ...legend), picture);
}

function drawCurve(points) {
  const title = "What more room would buy";
  if (!points.length) return card(title, html("div", "note", "No engine has looked up a request in the last two hours."));
  const [width, height, left, above, below] = [580, 200, 56, 20, 44];
  const hasSsd = points[0].ssd_bytes > 0;
  const series = [["hit ratio", "hit_ratio"], ...(hasSsd ? [["from RAM alone", "ram_hit_ratio"]] : [])];
  const highest = Math.max(0.1, Math.ceil(5 * points.at(-1).hit_ratio) / 5);
  const x = (i) => left + (width - left) * (i + 0.5) / points.length;
  const y = (value) => above + (height - above - below - 12) * (1 - value / highest);
  const caption = (i, line, text) => svg("text", { x: x(i), y: height - below + 14 * line, "text-anchor": "middle" }, text);
  const picture = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title },
    ...gridLines(highest, percent, y, left, width),
    ...points.flatMap((point, i) => [
      caption(i, 1, { 0.5: "half", 1: "now" }[point.factor] ?? `${point.factor} times`),
      caption(i, 2, `RAM ${bytes(point.ram_bytes)}`),
      caption(i, 3, hasSsd ? `SSD ${bytes(point.ssd_bytes)}` : "")]),
    ...series.map(([, field], s) => svg("g", { class: `series-${s}` },
      svg("path", { d: points.map((point, i) => `${i ? "L" : "M"}${x(i)} ${y(point[field])}`).join("") }),
      ...points.flatMap((point, i) => [
        svg("circle", { cx: x(i), cy: y(point[field]), r: point.factor === 1 ? 5 : 3 }),
        svg("text", { class: "value", x: x(i), y: y(point[field]) + (s ? 18 : -9), "text-anchor": "middle" }, percent(point[field]))]))));
  const legend = series.map(([name], s) => html("span", `series-${s}`, `● ${name}`));
  return card(title, html("div", "legend", ...legend, html("span", "note", "estimated from a sample of the last two hours")), picture);
}

function drawTable([title, whenEmpty, columns], rows) {
  if (!rows.length) return card(title, html("div", "note", whenEmpty));
  const line = (tag, text) => html("tr", "", ...columns.map((column) => html(tag, column[2] ? "" : "text", text(column))));
  const value = (row, field) => (typeof field === "function" ? field(row) : row[field]);
  return card(title, html("table", "",
    line("th", ([heading]) => heading),
    ...rows.map((row) => line("td", ([, field, format]) => shown(value(row, field), format ?? String)))));
}

function drawHeadline({ stats }) {
  const figure = (title, value, note) => card(title, html("div", "figure", value), html("div", "note", note));
  const tier = (title, name, blocks) => stats[`${name}_cap_bytes`]
    ? figure(title, bytes(stats[`${name}_used_bytes`]), `of ${bytes(stats[`${name}_cap_bytes`])}, ${count(blocks)} blocks`)
    : figure(title, "off", "");
  return [
    figure("Hit ratio", shown(hitShare(stats.hit_tokens, stats.miss_tokens), percent), "of the tokens that engines lacked"),
    figure("Tokens saved", count(stats.tokens_saved),
      `blocks: ${TIERS.map(([name, field]) => `${name} ${count(stats[`${field}_hits`])}`).join(", ")}`),
    figure("Prefill saved", shown(stats.prefill_seconds_saved || null, spent), "at the engines' measured rates"),
    tier("RAM", "ram", stats.warm_blocks),
    ["out_of_service", "returning"].includes(stats.ssd_state)
      ? figure("SSD", ssdState(stats), `${count(stats.ssd_blocks_set_aside)} blocks set aside`)
      : tier("SSD", "ssd", stats.cold_blocks),
    figure("Usable", shown(ratio(stats.usable_bytes, stats.held_bytes), percent), `of ${bytes(stats.held_bytes)} held`),
    ...(stats.ssd_cap_bytes
      ? [figure("SSD writes", shown(ratio(stats.bytes_written, stats.bytes_put), (n) => n.toFixed(2)), "bytes for each byte put")]
      : []),
  ];
}

function noticesOf({ stats }) {
  const failures = stats.read_failures + stats.write_failures;
  return [
    stats.ssd_trouble && `The SSD is ${ssdState(stats)}: ${stats.ssd_trouble}`,
    stats.index_trouble && `The index has failed, and will be rebuilt: ${stats.index_trouble}`,
    stats.fallbacks.length && `Slower paths are in force: ${stats.fallbacks.join(", ")}. Run kvcached doctor.`,
    stats.checksum_failures && `${count(stats.checksum_failures)} damaged blocks were caught and not served.`,
    failures && `The SSD failed for ${count(failures)} blocks: see the log.`,
    stats.silent_peers && `Peers that do not answer: ${stats.silent_peers}.`,
  ].filter(Boolean);
}

const show = (id, children) => document.getElementById(id).replaceChildren(...children);

function showState(text) {
  show("state", [text]);
  document.getElementById("state").className = text === "ready" ? "ready" : "";
}

function draw(history) {
  const now = history.at(-1);
  showState(now.ready ? "ready" : "starting or stopping");
  show("about", [`node ${now.stats.node_id} · version ${now.version} · ${now.stats.transport} · up ${age(now.uptime_seconds)}`]);
  show("notices", noticesOf(now).map((text) => html("li", "", text)));
  show("headline", drawHeadline(now));
  show("advice", [drawCurve(now.curve),
    html("div", "stack", drawTable(CAUSE_TABLE, now.causes), drawTable(LOSS_TABLE, lossesOf(now.stats)))]);
  show("charts", CHARTS.map((chart) => drawChart(chart, history)));
  show("tables", Object.entries(TABLES).map(([name, table]) => drawTable(table, now[name] ?? [])));
}

const fetched = async (name) => (await fetch(name, { signal: AbortSignal.timeout(5 * POLL_MS) })).json();

// `kept` has a sample for each step: the daemon's own at first, and then some of those polled.
async function poll(kept) {
  let now = null;
  try {
    const latest = await fetched("status.json");
    const isBehind = kept.at(-1)?.run !== latest.run || latest.uptime_seconds - kept.at(-1).uptime_seconds > 3 * STEP_SECONDS;
    if (isBehind) kept = await fetched("history.json");
    now = latest;
  } catch {
    showState("not answering");
  }
  if (now) {
    const since = (old) => now.uptime_seconds - old.uptime_seconds;
    kept = kept.filter((old) => old.run === now.run && since(old) > 0 && since(old) <= KEPT_SECONDS);
    // The last point covers most of a step too, so that it does not jitter.
    draw([...kept.filter((old, i) => !i || since(old) >= STEP_SECONDS / 2), now]);
    if (!kept.length || since(kept.at(-1)) >= STEP_SECONDS) kept.push(now);
  }
  setTimeout(poll, POLL_MS, kept);
}

poll([]);
