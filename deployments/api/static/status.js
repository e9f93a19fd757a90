// The status page. It asks for /status every two seconds, and shows what that says.

import { charts } from "./charts.js";
import { clearPlayground, offerModels } from "./playground.js";
import {
  apiKey,
  byId,
  counted,
  duration,
  element,
  number,
  percent,
  problemOf,
  quiet,
  request,
  setOptions,
  table,
  timeOfDay,
  update,
} from "./shared.js";

const PERIOD_MS = 2000;
const HIDDEN_PERIOD_MS = 15000;
const PATIENCE_MS = 12000;

// For each state of a model or a replica, and each kind of event: its words and its colour.
const STATES = {
  serving: ["Serving", "good"],
  asleep: ["Asleep", "neutral"],
  waking: ["Waking", "first"],
  no_engine: ["No engine", "warning"],
  down: ["Down", "critical"],
  ready: ["Ready", "good"],
  starting: ["Starting", "first"],
  draining: ["Draining", "neutral"],
  silent: ["Not answering", "critical"],
  scaled: ["Scaled", "first"],
  removed: ["Removed", "neutral"],
  short: ["Short of replicas", "warning"],
  died: ["Died", "critical"],
  froze: ["Froze", "critical"],
  failed: ["Failed", "critical"],
  failed_start: ["Failed to start", "critical"],
};

// The last answer, or null while there is none that this key may see.
let status = null;
let heardAt = 0;
let pointer = null;
let timer;
let latestPoll = 0;

async function poll() {
  clearTimeout(timer);
  const thisPoll = ++latestPoll;
  const { reply, answer, problem } = await ask();
  // The key may have changed meanwhile.
  if (thisPoll !== latestPoll) return;
  if (reply?.status === 401) return askForKey();
  if (answer) {
    [status, heardAt] = [answer, Date.now() / 1000];
    showStatus();
  } else {
    const age = status ? ` The figures below are from ${timeOfDay(heardAt)}.` : "";
    const headline = problem ? "The server gives no status" : "The server is not answering";
    showVerdict("critical", headline, [], `${problem ?? ""}${age} This page keeps trying.`);
  }
  byId("status-view").classList.toggle("stale", !answer);
  byId("sign-in").hidden = true;
  showView();
  timer = setTimeout(poll, document.hidden ? HIDDEN_PERIOD_MS : PERIOD_MS);
}

async function ask() {
  try {
    const reply = await request("status", { signal: AbortSignal.timeout(PATIENCE_MS) });
    return reply.ok
      ? { reply, answer: await reply.json() }
      : { reply, problem: await problemOf(reply) };
  } catch {
    return {};
  }
}

// It asks no more until there is a new key, since each refusal counts as an error of the server.
function askForKey() {
  status = null;
  for (const id of [
    "models",
    "charted",
    "charts",
    "replicas",
    "requests",
    "usage",
    "events",
    "model",
    "version",
  ]) {
    byId(id).replaceChildren();
  }
  clearPlayground();
  if (apiKey.get())
    showVerdict("warning", "That key was refused", [], "It may be mistyped or revoked.");
  else
    showVerdict(
      "neutral",
      "This server needs a key",
      [],
      "An admin key shows every team. Any other shows its own.",
    );
  apiKey.set("");
  byId("sign-in").hidden = false;
  showView();
  byId("key").focus();
}

function showView() {
  const view = location.hash === "#playground" ? "playground" : "status";
  for (const name of ["status", "playground"]) {
    byId(`${name}-view`).hidden = !status || name !== view;
    document.querySelector(`nav [href="#${name}"]`).ariaCurrent = name === view ? "page" : null;
  }
  byId("identity").hidden = !status?.key.name;
}

function showVerdict(tone, headline, problems, summary) {
  byId("verdict").className = tone;
  update(byId("headline"), new Text(headline));
  update(
    byId("problems"),
    ...problems.map((one) => element("li", { class: `dot ${one.severity}` }, one.text)),
  );
  update(byId("summary"), new Text(summary));
  document.title = `${headline} · Rayloom`;
}

function showStatus() {
  const { problems, models, key } = status;
  const down = new Set(models.filter((one) => one.state === "down").map((one) => one.name)).size;
  const sum = (field) => models.reduce((total, model) => total + (latest(model)[field] ?? 0), 0);
  const summary = [
    `${number(sum("requests"))} requests/s`,
    `${number(sum("output_tokens"))} output tokens/s`,
    `${number(sum("running"))} running`,
    `${number(sum("waiting"))} waiting`,
    `as of ${timeOfDay(heardAt)}`,
  ]
    .map(unbroken)
    .join(" · ");
  if (status.is_stopping) showVerdict("critical", "The server is shutting down", [], summary);
  else if (down)
    showVerdict("critical", `${counted(down, "model")} cannot answer`, problems, summary);
  else if (problems.length) showVerdict("warning", "Serving, but needs a look", problems, summary);
  else showVerdict("good", "All is well", [], summary);

  byId("key-name").textContent = key.name + (key.is_admin ? " (admin)" : "");
  setOptions(
    byId("charted"),
    models.map((model) => model.label),
  );
  byId("charted").hidden = models.length < 2;
  offerModels(models);
  showCharts();
  const tables = {
    models: modelTable,
    replicas: replicaTable,
    requests: requestTable,
    usage: usageTable,
    events: eventTable,
  };
  for (const [id, make] of Object.entries(tables)) update(byId(id), make());
}

function showCharts() {
  const model = status.models.find((one) => one.label === byId("charted").value);
  const isLoss = (event) =>
    STATES[event.kind]?.[1] === "critical" && [null, model?.label].includes(event.model);
  const marks = status.events.filter(isLoss).map((event) => event.at);
  update(byId("charts"), ...charts(model?.points ?? [], status.at, marks, pointer));
}

const unbroken = (words) => words.replaceAll(" ", "\u00a0");
const latest = (model) => model.points.at(-1) ?? {};
const below = (...text) => element("span", { class: "quiet below" }, ...text);
const note = (text) => element("p", { class: "quiet figures" }, text);

function state(name) {
  const [words, tone] = STATES[name] ?? [name, "neutral"];
  return element("span", { class: `dot ${tone}` }, words);
}

function gauge(share, high = 0.9) {
  return (
    share != null && [element("meter", { value: share, high, "aria-hidden": true }), percent(share)]
  );
}

function modelTable() {
  const figure = (title, field, format) => [
    title,
    (model) => format(latest(model)[field]),
    "figure",
  ];
  const name = (model) => [
    element("b", {}, model.name),
    model.root !== model.name && quiet(` from ${model.root}`),
    model.adapters.length > 0 && quiet(` with ${counted(model.adapters.length, "adapter")}`),
  ];
  const columns = [
    ["Model", name, "full"],
    ["Version", (model) => model.version],
    ["Share", (model) => `${number(model.share)}%`, "figure"],
    ["State", (model) => state(model.state)],
    figure("Requests/s", "requests", number),
    figure("Failed/s", "failed", number),
    figure("First token, p95", "first_token_p95", duration),
    figure("Running", "running", number),
    figure("Waiting", "waiting", number),
  ];
  return table(status.models, columns, "This key may use no model.");
}

function replicaTable() {
  const starting = Object.entries(status.starting).flatMap(([deployment, count]) =>
    Array(count).fill({ deployment, state: "starting" }),
  );
  const rows = [...status.replicas, ...starting].sort((a, b) =>
    a.deployment.localeCompare(b.deployment),
  );
  const count = (title, field) => [
    title,
    (replica) => replica[field] != null && number(replica[field]),
    "figure",
  ];
  const columns = [
    [
      "Replica",
      (one) => [element("b", {}, one.deployment), one.process && quiet(` ${one.process}`)],
      "full",
    ],
    ["State", (one) => state(one.state)],
    ["Load", (one) => gauge(one.load)],
    ["KV cache", (one) => gauge(one.kv_used)],
    // It is meant to fill up.
    ["KV on host", (one) => gauge(one.host_kv_used, 1)],
    count("Running", "running"),
    count("Waiting", "waiting"),
  ];
  return table(rows, columns, "No replica has reported yet.");
}

function requestTable() {
  const ids = (row) => [
    element("code", {}, row.id),
    row.client_id && below(element("code", {}, row.client_id)),
  ];
  const columns = [
    ["Id, and x-request-id", ids, "full"],
    ["Age", (row) => duration(row.age_s), "figure"],
    ["Phase", (row) => row.phase],
    status.key.name && ["Key", (row) => row.key, "name"],
    ["Tokens in", (row) => number(row.prompt_tokens), "figure"],
    ["Tokens out", (row) => number(row.output_tokens), "figure"],
    status.models.length > 1 && ["Model", (row) => row.model, "full"],
  ];
  return table(status.requests, columns.filter(Boolean), "No request is open.");
}

function usageTable() {
  const both = (title, field) => [
    title,
    (row) => [number(row.last_minute[field]), quiet(` / ${number(row.total[field])}`)],
    "figure",
  ];
  const columns = [
    ["Key", (row) => element("b", {}, row.key), "full"],
    ["Open", (row) => number(row.open), "figure"],
    both("Requests", "requests"),
    both("Refused, 429", "refused"),
    both("Failed, 5xx", "failed"),
    both("Prompt tokens", "prompt"),
    both("Output tokens", "output"),
  ];
  if (!status.key.name)
    return table([], columns, "This server has no keys, so it cannot tell its users apart.");
  const tokens = ({ last_minute }) => last_minute.prompt + last_minute.output;
  const busiestFirst = status.usage.toSorted((a, b) => tokens(b) - tokens(a));
  const span = duration(status.at - status.since);
  const legend = note(`Each pair is of the last minute / the last ${span}.`);
  return element(
    "div",
    {},
    table(busiestFirst, columns, "No request has been counted yet."),
    busiestFirst.length > 0 && legend,
  );
}

function eventTable() {
  const ago = (event) => unbroken(`${duration(Math.max(status.at - event.at, 1))} ago`);
  const columns = [
    ["When", (event) => [timeOfDay(event.at), " ", quiet(ago(event))], "narrow"],
    ["Deployment", (event) => event.deployment, "narrow"],
    ["Event", (event) => state(event.kind), "narrow"],
    ["Details", (event) => event.detail, "full"],
  ];
  const start = `This record began ${duration(status.at - status.since)} ago.`;
  return element(
    "div",
    {},
    table(status.events, columns, "Nothing has happened yet."),
    note(start),
  );
}

function point(at) {
  pointer = at;
  if (status) showCharts();
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey.set(byId("key").value);
  byId("key").value = "";
  poll();
});
byId("forget-key").addEventListener("click", () => {
  apiKey.set("");
  latestPoll++;
  clearTimeout(timer);
  askForKey();
});
byId("charted").addEventListener("change", showCharts);
byId("charts").addEventListener("pointermove", (event) => {
  const plot = event.target.closest("svg")?.getBoundingClientRect();
  point(plot ? (event.clientX - plot.left) / plot.width : null);
});
byId("charts").addEventListener("pointerleave", () => point(null));
addEventListener("hashchange", showView);
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && byId("sign-in").hidden) poll();
});
poll();
