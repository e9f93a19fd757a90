// The playground. It is an ordinary client of the completion routes, with the page's key.

import {
  byId,
  counted,
  duration,
  element,
  problemOf,
  quiet,
  request,
  setOptions,
  table,
  textOf,
} from "./shared.js";

// No version's own name has a space.
const BY_SHARES = "by shares";
const form = byId("playground");
const transcript = byId("transcript");
let models = [];
let messages = [];
let running = null;
// Each mode keeps its own limit, since a search wants short answers.
let otherMaxTokens = "16";

const namesOf = (model) => [...(model.may_use ? [model.name] : []), ...model.adapters];
const chosenVersions = () => models.filter((model) => namesOf(model).includes(byId("model").value));

export function offerModels(all) {
  models = all.filter((model) => model.takes !== "embeddings");
  setOptions(byId("model"), [...new Set(models.flatMap(namesOf))]);
  offerVersions();
  byId("send").disabled = running !== null || !models.length;
}

function offerVersions() {
  const versions = chosenVersions().map((model) => model.version);
  setOptions(byId("version"), [BY_SHARES, ...versions]);
  byId("version-field").hidden = versions.length < 2;
}

export function clearPlayground() {
  running?.abort();
  messages = [];
  transcript.replaceChildren();
}

async function send() {
  const text = byId("message").value;
  const version = byId("version").value;
  const headers = version === BY_SHARES ? {} : { "x-rayloom-version": version };
  const isSearch = byId("mode").value === "beams";
  const isChat = chosenVersions()[0].takes === "chat";
  const asked = [...(isSearch ? [] : messages), { role: "user", content: text }];
  const body = { model: byId("model").value, max_tokens: byId("max-tokens").valueAsNumber };
  Object.assign(body, isChat ? { messages: asked } : { prompt: text });
  if (isSearch) {
    Object.assign(body, { use_beam_search: true, n: byId("width").valueAsNumber });
  } else {
    Object.assign(body, { stream: true, stream_options: { include_usage: true } });
    if (byId("temperature").value) body.temperature = byId("temperature").valueAsNumber;
  }

  const turn = {
    reasoning: element("div", { class: "text quiet" }),
    answer: element("div", { class: "text answer" }),
    figures: element("p", { class: "quiet figures" }, "Waiting…"),
    began: performance.now(),
  };
  const { reasoning, answer, figures } = turn;
  const shown = element("div", { class: "turn", "aria-busy": true }, reasoning, answer, figures);
  transcript.append(element("div", { class: "turn text own" }, text), shown);
  transcript.scrollTop = transcript.scrollHeight;
  const conversation = messages;
  byId("message").value = "";
  setRunning(new AbortController());
  try {
    const path = isChat ? "v1/chat/completions" : "v1/completions";
    const reply = await request(path, {
      body: JSON.stringify(body),
      headers,
      signal: running.signal,
    });
    if (!reply.ok) throw new Error(await problemOf(reply));
    figures.textContent = (await (isSearch ? showBeams : showStream)(reply, turn)).join(" · ");
  } catch (error) {
    const wasStopped = error.name === "AbortError";
    // `fetch` tells of a lost connection with a TypeError.
    const problem = error instanceof TypeError ? "The server did not answer." : error.message;
    figures.textContent = wasStopped ? "Stopped." : problem;
    figures.classList.toggle("problem", !wasStopped);
    if (!wasStopped) byId("message").value ||= text;
  } finally {
    if (!isSearch && answer.textContent) {
      conversation.push(asked.at(-1), { role: "assistant", content: answer.textContent });
    }
    shown.removeAttribute("aria-busy");
    transcript.scrollTop = transcript.scrollHeight;
    setRunning(null);
  }
}

async function showStream(reply, { reasoning, answer, figures, began }) {
  let firstAt, reason, last;
  for await (const chunk of eventsOf(reply)) {
    if (chunk.error) throw new Error(chunk.error.message);
    last = chunk;
    const [choice] = chunk.choices;
    const [thought, text] = [choice?.delta?.reasoning, choice?.delta?.content ?? choice?.text];
    const isAtEnd = transcript.scrollTop + transcript.clientHeight > transcript.scrollHeight - 40;
    if (thought) reasoning.append(thought);
    if (text) answer.append(text);
    if (isAtEnd) transcript.scrollTop = transcript.scrollHeight;
    if (thought || text) {
      firstAt ??= performance.now();
      figures.textContent = "";
    }
    reason = choice?.finish_reason ?? reason;
  }
  if (!last?.usage) throw new Error("The answer broke off.");
  return [
    `${counted(last.usage.completion_tokens, "token")} in ${since(began)}`,
    firstAt && `first after ${since(began, firstAt)}`,
    `finished by ${reason}`,
    `version ${last.system_fingerprint}`,
    last.id,
  ].filter(Boolean);
}

async function* eventsOf(reply) {
  let rest = "";
  for await (const text of textOf(reply)) {
    const lines = (rest + text).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

async function showBeams(reply, { answer, began }) {
  const { choices, id, system_fingerprint } = await reply.json();
  const textOfBeam = (beam) => [
    beam.message?.content ?? beam.text,
    beam.finish_reason === "length" && quiet("…"),
  ];
  const columns = [
    ["Rank", (beam) => beam.index + 1, "figure narrow"],
    ["Score", (beam) => beam.score.toFixed(3), "figure narrow"],
    ["Answer", textOfBeam, "text full"],
  ];
  answer.append(table(choices, columns, "There is no possible answer."));
  return [
    `${counted(choices.length, "answer")} in ${since(began)}`,
    `version ${system_fingerprint}`,
    id,
  ];
}

const since = (began, now = performance.now()) => duration((now - began) / 1000);

function setRunning(controller) {
  // A button that is disabled would lose the focus.
  if ([byId("send"), byId("stop")].includes(document.activeElement)) byId("message").focus();
  running = controller;
  byId("send").disabled = controller !== null;
  byId("stop").disabled = controller === null;
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running && models.length) send();
});
form.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
  if (
    event.target === byId("message") &&
    event.key === "Enter" &&
    !event.shiftKey &&
    !event.isComposing
  ) {
    event.preventDefault();
    form.requestSubmit();
  }
});
byId("model").addEventListener("change", offerVersions);
byId("stop").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", clearPlayground);
byId("mode").addEventListener("change", () => {
  const isSearch = byId("mode").value === "beams";
  byId("width-field").hidden = byId("width").disabled = !isSearch;
  byId("temperature-field").hidden = byId("temperature").disabled = isSearch;
  [byId("max-tokens").value, otherMaxTokens] = [otherMaxTokens, byId("max-tokens").value];
});
