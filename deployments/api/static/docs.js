// Shows openapi.json: each route with its fields, and a form that tries it.

import { apiKey, byId, element, quiet, request, textOf } from "./shared.js";

const HELLO = [{ role: "user", content: "Hello" }];
// A first body has these for each field that its route requires.
const EXAMPLES = { messages: HELLO, prompt: "Once upon a time", input: "Hello", tokens: [1, 2, 3] };
const LIMITS = { minimum: "≥", exclusiveMinimum: ">", maximum: "≤", exclusiveMaximum: "<" };
let schemas;

const nameOf = (schema) => schema.$ref.split("/").pop();
const formsOf = (schema) => schema.anyOf ?? schema.oneOf;

function typeOf(schema) {
  if (schema.$ref) {
    const named = schemas[nameOf(schema)];
    return named.properties ? nameOf(schema) : typeOf(named);
  }
  if (formsOf(schema)) return [...new Set(formsOf(schema).map(typeOf))].join(" | ");
  if ("const" in schema) return JSON.stringify(schema.const);
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" | ");
  if (schema.items)
    return `list of ${formsOf(schema.items) ? `(${typeOf(schema.items)})` : typeOf(schema.items)}`;
  // The ends of a 64-bit integer tell nothing, and JavaScript would round them.
  const limits = Object.keys(LIMITS).filter((name) => Math.abs(schema[name]) < 2 ** 53);
  const range = limits.map((name) => `${LIMITS[name]} ${schema[name]}`).join(" and ");
  return `${schema.type ?? "any"} ${range}`.trim();
}

// The names of the objects that a schema may hold.
function objectsIn(schema) {
  if (schema?.$ref) return schemas[nameOf(schema)].properties ? [nameOf(schema)] : [];
  const parts = schema ? (formsOf(schema) ?? [schema.items, schema.additionalProperties]) : [];
  return [...new Set(parts.flatMap(objectsIn))];
}

// Its content is made when it is first opened, since objects may hold themselves.
function folded(title, makeContent, kind = "") {
  const details = element("details", { class: kind }, element("summary", {}, title));
  details.addEventListener("toggle", () => details.append(...makeContent().filter(Boolean)), {
    once: true,
  });
  return details;
}

const foldedObject = (name) => folded(element("code", {}, name), () => fieldsOf(name));

function fieldsOf(name) {
  const { properties, required = [], description } = schemas[name];
  const describe = ([field, schema]) => [
    element("dt", {}, element("code", {}, field), required.includes(field) && quiet(" required")),
    element(
      "dd",
      {},
      element("code", { class: "quiet" }, typeOf(schema)),
      schema.default != null && quiet(` · default ${JSON.stringify(schema.default)}`),
      schema.description && element("p", {}, schema.description),
      objectsIn(schema).map(foldedObject),
    ),
  ];
  const isRequired = ([field]) => required.includes(field);
  const fields = Object.entries(properties).sort((a, b) => isRequired(b) - isRequired(a));
  return [
    description && element("p", {}, description),
    element("dl", {}, fields.flatMap(describe)),
  ];
}

function shapes(title, content = {}) {
  const forms = Object.entries(content).flatMap(([mediaType, { schema }]) =>
    schema
      ? objectsIn(schema).map(foldedObject)
      : [element("p", {}, element("code", {}, mediaType))],
  );
  return forms.length ? [element("h3", {}, title), ...forms] : [];
}

function exampleOf(content) {
  const { properties, required = [] } = schemas[objectsIn(content["application/json"].schema)[0]];
  const example = Object.fromEntries(required.map((field) => [field, EXAMPLES[field] ?? ""]));
  const limit = ["max_tokens", "max_output_tokens"].find((field) => field in properties);
  return JSON.stringify(limit ? { ...example, [limit]: 32 } : example, null, 2);
}

function trial(path, { parameters = [], requestBody }) {
  const inputs = parameters.map(({ name }) => element("input", { name, required: "" }));
  const body =
    requestBody &&
    element(
      "textarea",
      { rows: 9, spellcheck: false, class: "code" },
      exampleOf(requestBody.content),
    );
  const outcome = element("span", { role: "status" });
  const output = element("pre", { tabindex: 0, hidden: "" });
  const form = element(
    "form",
    { class: "row" },
    inputs.map((input) => element("label", { class: "full" }, input.name, input)),
    body && element("label", { class: "full" }, "Body", body),
    element("button", { class: "primary" }, "Send"),
    outcome,
  );
  let running;
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    running?.abort();
    running = new AbortController();
    const filled = path.replace(/{(\w+)}/g, (_, name) =>
      encodeURIComponent(form.elements[name].value),
    );
    [outcome.textContent, output.textContent] = ["Waiting…", ""];
    try {
      const reply = await request(`.${filled}`, { body: body?.value, signal: running.signal });
      outcome.textContent = `${reply.status} ${reply.statusText}`;
      for await (const text of textOf(reply)) {
        output.hidden = false;
        output.append(text);
      }
      if (reply.headers.get("Content-Type")?.startsWith("application/json")) {
        output.textContent = JSON.stringify(JSON.parse(output.textContent), null, 2);
      }
    } catch (error) {
      if (error.name !== "AbortError") outcome.textContent = "The server did not answer.";
    }
  });
  return [element("h3", {}, "Try it"), form, output];
}

function route(path, method, operation) {
  const title = [
    element("code", { class: "method" }, method.toUpperCase()),
    element("code", { class: "path" }, path),
    quiet(operation.summary, operation.security && " · needs a key"),
  ];
  const content = () => [
    ...shapes("Request", operation.requestBody?.content),
    ...shapes("Answer", operation.responses[200].content),
    ...shapes("Error", operation.responses.default.content),
    ...trial(path, operation),
  ];
  return folded(title, content, "route");
}

byId("key").value = apiKey.get();
byId("key").addEventListener("input", (event) => apiKey.set(event.target.value));
try {
  const description = await (await request("openapi.json")).json();
  schemas = description.components.schemas;
  for (const [path, operations] of Object.entries(description.paths)) {
    for (const [method, operation] of Object.entries(operations)) {
      byId("routes").append(route(path, method, operation));
      if (operation.security) byId("key-field").hidden = false;
    }
  }
} catch {
  byId("routes").append(
    element("p", { class: "problem" }, "The server did not answer. Load this page again."),
  );
}
