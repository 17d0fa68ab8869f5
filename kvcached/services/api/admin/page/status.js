// Polls status.json and draws it. Text only ever becomes text nodes: names come from clients.
"use strict";

const POLL_MS = 1000;
const KEPT_SECONDS = 300;
const SVG = "http://www.w3.org/2000/svg";
const TIERS = [["RAM", "ram"], ["SSD", "ssd"], ["peers", "remote"]];

function scaled(value, step, units) {
  let unit = 0;
  while (value >= step && unit < units.length - 1) { value /= step; unit++; }
  return `${Number(value.toPrecision(value < 1000 ? 3 : 4))}${units[unit]}`;
}
const count = (n) => scaled(n, 1000, ["", " k", " M", " G"]);
const bytes = (n) => scaled(n, 1024, [" B", " KiB", " MiB", " GiB", " TiB"]);
const time = (s) => scaled(s * 1e6, 1000, [" µs", " ms", " s"]);
const percent = (share) => `${Math.round(share * 100)}%`;
const age = (s) => s < 7200 ? scaled(Math.round(s), 60, [" s", " min"]) : `${Math.round(s / 3600)} h`;
const ratio = (part, whole) => (whole ? part / whole : null);
const shown = (value, format) => (value == null ? "–" : format(value));
const readHits = (stats) => stats.ram_hits + stats.ssd_hits + stats.remote_hits;

const ssdState = (stats) => stats.ssd_state.replaceAll("_", " ");

const reads = (stats) => [readHits(stats), stats.read_misses];
const matches = (stats) => [stats.match_hits, stats.match_misses];

const hitRatio = (outcomes) => (now, before) => {
  const [hits, misses] = outcomes(now.stats).map((n, i) => n - outcomes(before.stats)[i]);
  return ratio(hits, hits + misses);
};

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
  { title: "Hit ratio", format: percent, top: 1, series: [["prompts matched", hitRatio(matches)], ["reads", hitRatio(reads)]] },
  { title: "Tier occupancy", format: percent, top: 1, series: [["RAM", fill("ram")], ["SSD", fill("ssd")]] },
  { title: "Read latency, 99% of calls within", format: time, series: TIERS.map(([name, tier]) => [name, p99(tier)]) },
  {
    title: "Traffic, blocks a second",
    format: count,
    series: [
      ["read", rate(readHits)],
      ["spilled", rate((stats) => stats.spills)],
      ["from peers", rate((stats) => stats.peer_hits)],
      ["put", rate((stats) => stats.puts)],
    ],
  },
];

// A column is a heading, a field, and a format unless it is text.
const TABLES = {
  models: ["Models", "No engine has stored a block yet.", [
    ["Model", "model"], ["Blocks", "blocks", count], ["Hits", "hits", count],
    ["Tokens saved", "tokens_saved", count]]],
  clients: ["Clients", "No engine is connected.", [
    ["Program", "name"], ["Process", "pid", String], ["Hits", "hits", count], ["Misses", "misses", count],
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

function drawChart({ title, format, top, series }, history) {
  const [width, height, left, above, below] = [580, 130, 56, 8, 18];
  const end = history.at(-1).uptime_seconds;
  const span = Math.max(30, end - history[0].uptime_seconds);
  const lines = series.map(([, measure]) =>
    history.slice(1).map((now, i) => [now.uptime_seconds, measure(now, history[i])]));
  const highest = top ?? (Math.max(0, ...lines.flat().map(([, value]) => value ?? 0)) || 1);
  const x = (seconds) => left + (width - left - 2) * (1 - (end - seconds) / span);
  const y = (value) => above + (height - above - below) * (1 - value / highest);
  const trace = (points) => points.map(([seconds, value], i) =>
    value == null ? "" : `${points[i - 1]?.[1] == null ? "M" : "L"}${x(seconds)} ${y(value)}h0`).join("");
  const picture = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title },
    ...[0, highest / 2, highest].flatMap((value) => [
      svg("line", { x1: left, x2: width, y1: y(value), y2: y(value) }),
      svg("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, value ? format(value) : "0")]),
    svg("text", { x: left, y: height - 2 }, `${age(span)} ago`),
    svg("text", { x: width, y: height - 2, "text-anchor": "end" }, "now"),
    ...lines.map((points, i) => svg("path", { class: `series-${i}`, d: trace(points) })));
  const legend = series.map(([name], i) =>
    html("span", `series-${i}`, `● ${name} ${shown(lines[i].at(-1)?.[1], format)}`));
  return card(title, html("div", "legend", ...legend), picture);
}

function drawTable([title, whenEmpty, columns], rows) {
  if (!rows.length) return card(title, html("div", "note", whenEmpty));
  const line = (tag, text) => html("tr", "", ...columns.map((column) => html(tag, column[2] ? "" : "text", text(column))));
  return card(title, html("table", "",
    line("th", ([heading]) => heading),
    ...rows.map((row) => line("td", ([, field, format]) => shown(row[field], format ?? String)))));
}

function drawHeadline({ stats }) {
  const figure = (title, value, note) => card(title, html("div", "figure", value), html("div", "note", note));
  const tier = (title, name, blocks) => stats[`${name}_cap_bytes`]
    ? figure(title, bytes(stats[`${name}_used_bytes`]), `of ${bytes(stats[`${name}_cap_bytes`])}, ${count(blocks)} blocks`)
    : figure(title, "off", "");
  // An engine that matches first reads only what is there, so its reads say little.
  const [hits, misses] = (stats.match_hits + stats.match_misses ? matches : reads)(stats);
  return [
    figure("Hit ratio", shown(ratio(hits, hits + misses), percent),
      TIERS.map(([name, field]) => `${name} ${count(stats[`${field}_hits`])}`).join(", ")),
    figure("Tokens saved", count(stats.tokens_saved), "read instead of prefilled"),
    tier("RAM", "ram", stats.warm_blocks),
    ["out_of_service", "returning"].includes(stats.ssd_state)
      ? figure("SSD", ssdState(stats), `${count(stats.ssd_blocks_set_aside)} blocks set aside`)
      : tier("SSD", "ssd", stats.cold_blocks),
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
  show("charts", CHARTS.map((chart) => drawChart(chart, history)));
  show("tables", Object.entries(TABLES).map(([name, table]) => drawTable(table, now[name] ?? [])));
}

async function poll(history) {
  let now = null;
  try {
    now = await (await fetch("status.json", { signal: AbortSignal.timeout(5 * POLL_MS) })).json();
  } catch {
    showState("not answering");
  }
  if (now) {
    const isSameRun = (old) => old.run === now.run;
    history = [...history.filter((old) => isSameRun(old) && now.uptime_seconds - old.uptime_seconds < KEPT_SECONDS), now];
    draw(history);
  }
  setTimeout(poll, POLL_MS, history);
}

poll([]);
