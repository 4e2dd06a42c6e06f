// The API's reference page, drawn from openapi.json. GET routes can be tried in place.

import "./theme.js";
import { get, withQuery } from "./api.js";
import { badge, form, h, loadInto, table } from "./dom.js";

const SHOWN_BYTES = 50_000;

const modelName = (schema) => schema.$ref?.split("/").pop();
const json = (value) => JSON.stringify(value, null, 2);

function typeOf(schema = {}) {
  if (schema.$ref) {
    const open = () => (document.getElementById(modelName(schema)).open = true);
    return h("a", { href: `#${modelName(schema)}`, onclick: open }, modelName(schema));
  }
  const choices = schema.anyOf ?? schema.oneOf;
  if (choices) return choices.map((choice, at) => [at > 0 && " | ", typeOf(choice)]);
  if (schema.enum || "const" in schema) return (schema.enum ?? [schema.const]).map(json).join(" | ");
  if (schema.items) return ["[", typeOf(schema.items), "]"];
  if (schema.additionalProperties?.constructor === Object) return ["{name: ", typeOf(schema.additionalProperties), "}"];
  return schema.type ?? "any";
}

function fieldCells(name, schema, isRequired) {
  const fallback = schema.default != null && ` Default: ${JSON.stringify(schema.default)}.`;
  return [h("th.mono", name, isRequired && " *"), h("td.mono", typeOf(schema)), h("td", schema.description, fallback)];
}

/** Reads only the start of the response, which may be a long stream. */
async function tryRoute(path, fields) {
  const query = { ...fields };
  const url = path.slice(1).replace(/{(\w+)}/g, (_, name) => (delete query[name], encodeURIComponent(fields[name])));
  const response = await fetch(withQuery(url, query), { headers: { Accept: "application/json, application/x-ndjson" } });
  const type = response.headers.get("Content-Type") ?? "";
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let text = "";
  for (let piece; text.length < SHOWN_BYTES && !(piece = await reader.read()).done; ) text += piece.value;
  await reader.cancel();
  const isWhole = /[/+]json/.test(type) && text.length < SHOWN_BYTES;
  const shown = isWhole ? json(JSON.parse(text)) : /json|text/.test(type) && text.slice(0, SHOWN_BYTES);
  return [h("p.mono", `${response.status} ${type} `, h("a", { href: response.url }, response.url)), shown && h("pre", shown)];
}

function operation(path, method, { summary, description, parameters = [], requestBody, responses }) {
  const output = h("div");
  const canTry = method === "get";
  const unique = [...new Map(parameters.map((parameter) => [parameter.name, parameter])).values()];
  const rows = unique.map(({ name, schema, required }) => {
    const input = canTry && h("td", h("input", { name, required, size: 12, "aria-label": name, placeholder: schema.examples?.[0] }));
    return h("tr", fieldCells(name, schema, required), input);
  });
  const content = (body) => Object.entries(body.content ?? {}).map(([type, { schema }]) => [" ", h("code", type), " ", schema?.$ref && typeOf(schema)]);
  const send = (fields) => loadInto(output, () => tryRoute(path, fields));
  return h(
    "details.card",
    h("summary", badge(method.toUpperCase(), canTry ? "ready" : "indexing"), " ", h("code", path), " ", h("span.faint", summary)),
    description && h("p", description),
    requestBody && h("p", h("b", "Body"), content(requestBody)),
    Object.entries(responses).map(([status, body]) => h("p", h("b", status), " ", body.description, content(body))),
    form("form.stack", send, rows.length > 0 && table(["Parameter", "Type", "Meaning", ...(canTry ? ["Value"] : [])], rows), canTry && h("div", h("button.primary", "Send"))),
    output,
  );
}

function model([name, { description, properties = {}, required = [], examples = [] }]) {
  const rows = Object.entries(properties).map(([field, schema]) => h("tr", fieldCells(field, schema, required.includes(field))));
  const fields = table(["Field", "Type", "Meaning"], rows);
  return h("details.card", { id: name }, h("summary", h("code", name)), description && h("p", description), fields, examples.map((example) => h("pre", json(example))));
}

loadInto(document.getElementById("main"), async () => {
  const { info, paths, components } = await get("openapi.json");
  const operations = Object.entries(paths).flatMap(([path, methods]) => Object.entries(methods).map((entry) => [path, ...entry]));
  const groups = Map.groupBy(operations, ([, , { tags }]) => tags?.[0] ?? "other");
  return [
    h("h1", `${info.title} API ${info.version}`),
    h("p.faint", info.summary),
    [...groups].map(([tag, members]) => [h("h2", tag[0].toUpperCase() + tag.slice(1)), members.map((member) => operation(...member))]),
    h("h2", "Documents"),
    Object.entries(components.schemas).map(model),
  ];
});
