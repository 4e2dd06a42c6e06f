// Trying a route from the API's reference page.

import { withQuery } from "./api.js";
import { fill, h } from "./dom.js";
import { byteSize } from "./format.js";
import { signIn } from "./signin.js";

const SHOWN_BYTES = 50_000;
/** So that a first try is a short stream. */
const SMALL = { batch_size: 4, steps: 2 };

const json = (value) => JSON.stringify(value, null, 2);
const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export const knownDatasets = h("datalist", { id: "dataset-names" });
const samples = new Map();
let example = { dataset: "NAME", feature: "FEATURE" };
let hasToken = false;

/** Fills the examples with real names. Reading the page needs no token, so this asks for none. */
async function findNames() {
  const read = (path) => fetch(path).then((response) => ((hasToken ||= response.status === 401), response.ok && response.json()));
  const { datasets = [] } = await read("v1/datasets");
  fill(knownDatasets, datasets.map(({ name }) => h("option", { value: name })));
  const first = datasets.find(({ status }) => status === "ready");
  if (!first) return;
  hasToken = Boolean((await read("session")).signed_in);
  const { features = {} } = await read(`v1/datasets/${encodeURIComponent(first.name)}/schema`);
  example = { dataset: first.name, feature: Object.values(features).find(({ type }) => type !== "bytes")?.name ?? example.feature };
  for (const [input, sample] of samples) input.defaultValue = json(sample()); // What was typed stays.
}

let naming = findNames().catch(() => {}); // Sending a request says why.

/** A field for a request's body, which starts with the least that the schema demands. */
export function sampleBody(schema, schemas) {
  function sample({ $ref = "" }) {
    const name = $ref.split("/").pop();
    if (name === "View") return { dataset: example.dataset };
    const { properties = {}, required = [] } = schemas[name] ?? {};
    const fields = required.map((field) => [field, example[field] ?? sample(properties[field])]);
    return Object.fromEntries([...fields, ...Object.entries(SMALL).filter(([field]) => field in properties)]);
  }
  const input = h("textarea.mono", { rows: 7, spellcheck: "false", "aria-label": "Body" }, json(sample(schema)));
  samples.set(input, () => sample(schema));
  return input;
}

/** Sends the request, and shows it as a curl command, with the response, whatever its status. */
export async function tryRoute(asked, signal) {
  await naming;
  const { path, method, fields, body, accept } = asked;
  const query = { ...fields };
  const url = path.slice(1).replace(/{(\w+)}/g, (_, name) => (delete query[name], encodeURIComponent(fields[name])));
  const headers = { ...(accept && { Accept: accept }), ...(body && { "Content-Type": "application/json" }) };
  const response = await fetch(withQuery(url, query), { method, headers, body: body?.value, signal }).catch(() => {
    throw Object.assign(new Error("The server cannot be reached."), { canRetry: true });
  });
  if (response.status === 401) {
    await signIn();
    naming = findNames().catch(() => {});
    return tryRoute(asked, signal);
  }
  const options = Object.entries(headers).map(([name, value]) => `-H ${quoted(`${name}: ${value}`)}`);
  const token = hasToken && '-H "Authorization: Bearer $SHARDSERVE_TOKEN"';
  const command = [`curl ${quoted(response.url)}`, token, ...options, body && `-d ${quoted(body.value.replace(/\n\s*/g, " "))}`];
  const type = response.headers.get("Content-Type") ?? "";
  const link = method === "get" && h("a", { href: response.url }, response.url);
  return h("div.stack", h("pre.command", command.filter(Boolean).join(" \\\n  ")), h("p.mono.status", `${response.status} ${type} `, link), await describe(response, type));
}

/** Reads only the start of the response, which may be a long stream. */
async function describe(response, type) {
  const [reader, pieces] = [response.body?.getReader(), []];
  let [size, isWhole] = [0, !reader];
  while (!isWhole && size < SHOWN_BYTES) {
    const { done, value } = await reader.read().catch(() => ({}));
    if (!(isWhole = done) && !value) break;
    size += value?.length ?? 0;
    if (value) pieces.push(value);
  }
  const note = !isWhole && (size < SHOWN_BYTES ? "The response was broken off." : `Only the first ${byteSize(SHOWN_BYTES)} are shown.`);
  if (size >= SHOWN_BYTES) await reader.cancel().catch(() => {});
  if (!/json|text/.test(type)) return h("p.faint", `${isWhole ? "" : "At least "}${byteSize(size)}, which are not text.`);
  const text = await new Blob(pieces).slice(0, isWhole ? size : SHOWN_BYTES).text();
  return [h("pre.response", isWhole && /[/+]json/.test(type) ? json(JSON.parse(text)) : text), note && h("p.faint", note)];
}
