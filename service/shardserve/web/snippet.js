// The Code tab: programs that each give the previewed batch.

import { button, h, loadInto } from "./dom.js";
import { json, keywords, python } from "./literals.js";
import { batchesBody, planOf, positionOf } from "./plan.js";
import { isSignedIn } from "./session.js";
import { areSame, servedSpecs, specsOf } from "./specs.js";

const TOKEN = "SHARDSERVE_TOKEN";

export function snippetTab(source) {
  const element = h("div");
  return { element, show: (view) => loadInto(element, (signal) => snippets(source, view, signal)) };
}

async function snippets(source, view, signal) {
  const [specs, hasToken] = await Promise.all([specsOf(source, view, signal), isSignedIn(signal)]);
  const plan = planOf(view, specs);
  const body = batchesBody(plan, source.info.name);
  const isServed = areSame(specs, servedSpecs(source));
  if (isServed) body.delete("features");
  const root = new URL(".", location.href).href.slice(0, -1);
  const { batch_size, seed, epoch, step } = plan;
  return [
    h("p.faint", `Each gives the batch of Batch preview: size ${batch_size}, seed ${seed}, epoch ${epoch}, step ${step}.`),
    view.search && h("p.faint", "The search text of Records does not apply to batches; its filter does."),
    hasToken && h("p", "This server needs a token. Set it first: ", h("code", `export ${TOKEN}=…`)),
    block("Python", client(root, source.info.name, plan, isServed, hasToken)),
    block("pandas", pandas(root, body, hasToken)),
    block("curl", curl(root, body, hasToken)),
    h("p.faint", "pandas and curl leave out masked rows. Without “position” and “steps”, they give the whole epoch."),
  ];
}

function client(root, name, plan, isServed, hasToken) {
  const { specs, where, cut, transforms, batch_size, seed, epoch, step } = plan;
  const spec = ([name, { kind, options }]) => `    ${python(name)}: ss.${kind}(${keywords(options).join(", ")}),`;
  const applies = transforms.map(({ name, options }) => `ss.Apply(${[python(name), ...keywords(options)].join(", ")})`);
  const view = [`dataset(${python(name)})`, where && `where(${python(where)})`, cut && `${cut.method}(${keywords(cut.options).join(", ")})`];
  const options = [batch_size, !isServed && "features", `seed=${seed}`, `epoch=${epoch}`, applies.length > 0 && `apply=[${applies.join(", ")}]`];
  return [
    hasToken && ["import os", ""],
    "import shardserve_client as ss",
    "",
    !isServed && ["features = {", [...specs].map(spec), "}"],
    `with ss.Client(${python(root)}${hasToken ? `, token=os.environ["${TOKEN}"]` : ""}) as client:`,
    `    ds = client.${view.filter(Boolean).join(".")}`,
    `    with ds.batches(${options.filter((option) => option !== false).join(", ")}) as stream:`,
    step > 0 && `        stream.load_state_dict({**stream.state_dict(), "position": ${positionOf(plan)}})  # Step ${step}.`,
    "        batch = next(stream)  # To train: for batch in stream.",
    "print(batch)",
  ];
}

/** A line for each field of the body, and for each of its features. */
function bodyLines(body, isPython) {
  const lines = (map, indent) =>
    [...map].map(([name, value], at) => {
      const [start, end] = [`${indent}${json(name)}: `, at < map.size - 1 || isPython ? "," : ""];
      return value === body.get("features") ? [`${start}{`, lines(value, indent + indent), `${indent}}${end}`] : start + json(value, isPython) + end;
    });
  return ["{", lines(body, "    "), "}"].flat(Infinity).join("\n");
}

function pandas(root, body, hasToken) {
  return [
    hasToken && ["import os", ""],
    "import httpx",
    "import pyarrow as pa",
    "",
    `plan = ${bodyLines(body, true)}`,
    'headers = {"Accept": "application/vnd.apache.arrow.stream"}',
    hasToken && `headers["Authorization"] = "Bearer " + os.environ["${TOKEN}"]`,
    `response = httpx.post(${python(`${root}/v1/batches`)}, json=plan, headers=headers, timeout=None)`,
    "frame = pa.ipc.open_stream(response.raise_for_status().content).read_pandas()",
  ];
}

function curl(root, body, hasToken) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl ${quoted(`${root}/v1/batches`)} \\`,
    hasToken && `  -H "Authorization: Bearer $${TOKEN}" \\`,
    "  -H 'Accept: application/x-ndjson' -H 'Content-Type: application/json' \\",
    `  -d ${quoted(bodyLines(body, false))}`,
  ];
}

function block(title, lines) {
  const code = h("pre", { tabindex: 0, "aria-label": title }, lines.flat(Infinity).filter((line) => line !== false).join("\n"));
  const copy = async ({ target }) => {
    getSelection().selectAllChildren(code); // The clipboard is closed to pages served over plain HTTP.
    const isCopied = await navigator.clipboard?.writeText(code.textContent).then(() => true, () => false);
    target.textContent = isCopied || document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
  };
  return [h("h2", title), h("div.card.snippet", code, button("Copy", copy, { class: "small" }))];
}
