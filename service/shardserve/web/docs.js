// The API's reference page, drawn from openapi.json. Every route can be tried in place.

import "./theme.js";
import { get } from "./api.js";
import { badge, form, h, loadInto, select, table } from "./dom.js";
import { knownDatasets, sampleBody, tryRoute } from "./trying.js";

const modelName = (schema) => schema.$ref?.split("/").pop();
const json = (value) => JSON.stringify(value, null, 2);

/** Descriptions use as much of Markdown as code spans, paragraphs and lists. */
const inline = (text = "") => text.split("`").map((part, at) => (at % 2 ? h("code", part) : part));
const block = (text) => (text.startsWith("- ") ? h("ul", text.slice(2).split("\n- ").map((item) => h("li", inline(item)))) : h("p", inline(text)));
const prose = (text) => text?.trim().split("\n\n").map(block);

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
  return [h("th.mono", name, isRequired && " *"), h("td.mono", typeOf(schema)), h("td", inline(schema.description), fallback)];
}

function operation(path, method, { summary, description, parameters = [], requestBody, responses }, schemas) {
  const output = h("div");
  const unique = [...new Map(parameters.map((parameter) => [parameter.name, parameter])).values()];
  const rows = unique.map(({ name, schema, required }) => {
    const input = h("input", { name, required, size: 12, "aria-label": name, placeholder: schema.examples?.[0], list: name === "name" && knownDatasets.id });
    return h("tr", fieldCells(name, schema, required), h("td", input));
  });
  const content = (body) => Object.entries(body.content ?? {}).map(([type, { schema }]) => [" ", h("code", type), " ", schema?.$ref && typeOf(schema)]);
  const offered = Object.keys(responses[200]?.content ?? {});
  const readable = offered.find((type) => type.includes("ndjson"));
  const accept = readable && select(offered, readable);
  const body = requestBody && sampleBody(requestBody.content["application/json"].schema, schemas);
  const send = (fields) => loadInto(output, (signal) => tryRoute({ path, method, fields, body, accept: accept?.value }, signal));
  return h(
    "details.card",
    h("summary", badge(method.toUpperCase(), method === "get" ? "ready" : "indexing"), " ", h("code", path), " ", h("span.faint", summary)),
    prose(description),
    requestBody && h("p", h("b", "Body"), content(requestBody)),
    Object.entries(responses).map(([status, body]) => h("p", h("b", status), " ", inline(body.description), content(body))),
    form("form.stack", send, rows.length > 0 && table(["Parameter", "Type", "Meaning", "Value"], rows), body, h("div.row", accept && h("label", "Accept", accept), h("button.primary", "Send"))),
    output,
  );
}

function model([name, { description, properties = {}, required = [], examples = [] }]) {
  const rows = Object.entries(properties).map(([field, schema]) => h("tr", fieldCells(field, schema, required.includes(field))));
  const fields = table(["Field", "Type", "Meaning"], rows);
  return h("details.card", { id: name }, h("summary", h("code", name)), prose(description), fields, examples.map((example) => h("pre", json(example))));
}

loadInto(document.getElementById("main"), async (signal) => {
  const { info, paths, components } = await get("openapi.json", {}, signal);
  const operations = Object.entries(paths).flatMap(([path, methods]) => Object.entries(methods).map((entry) => [path, ...entry]));
  const groups = Map.groupBy(operations, ([, , { tags }]) => tags?.[0] ?? "other");
  return [
    h("h1", `${info.title} API ${info.version}`),
    h("p.faint", info.summary),
    prose(info.description),
    knownDatasets,
    [...groups].map(([tag, members]) => [h("h2", tag[0].toUpperCase() + tag.slice(1)), members.map((member) => operation(...member, components.schemas))]),
    h("h2", "Documents"),
    Object.entries(components.schemas).map(model),
  ];
});
