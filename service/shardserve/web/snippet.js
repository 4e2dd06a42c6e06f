// The Code tab: programs that read this dataset, with the page's filter and specs.

import { datasetPath, withQuery } from "./api.js";
import { button, h, loadInto } from "./dom.js";
import { orderOf, parseOptions, python, servedSpecs, specsOf } from "./specs.js";

const SHOWN_OUTPUTS = 3;

export function snippetTab(source) {
  const element = h("div");
  return { element, show: (view) => loadInto(element, () => snippets(source, view)) };
}

/** Written afresh from the parsed values, so that a shared address cannot smuggle code in. */
function specLine([name, [kind, options]]) {
  const pairs = Object.entries(parseOptions(name, options)).filter(([option]) => /^\w+$/.test(option));
  return `    ${python(name)}: ss.${kind}(${pairs.map(([option, value]) => `${option}=${python(value)}`).join(", ")}),`;
}

async function snippets(source, view) {
  const specs = await specsOf(source, view);
  const isServed = JSON.stringify(specs) === JSON.stringify(servedSpecs(source));
  const { batch_size, seed } = orderOf({ batch_size: "256", ...view });
  const root = new URL(".", location.href).href;
  const names = Object.keys(specs).slice(0, SHOWN_OUTPUTS);
  const client = [
    "import shardserve_client as ss",
    "",
    ...(isServed ? [] : ["features = {", ...Object.entries(specs).map(specLine), "}"]),
    `with ss.Client(${python(root.slice(0, -1))}) as client:`,
    `    ds = client.dataset(${python(source.info.name)})${view.where ? `.where(${python(view.where)})` : ""}`,
    `    for batch in ds.batches(${batch_size}, ${isServed ? "" : "features=features, "}seed=${seed}):`,
    `        print(${names.map((name) => `batch[${python(name)}]`).join(", ")})`,
    "        break",
  ];
  const url = (route, query) => root + withQuery(`${datasetPath(source.info.name)}/${route}`, query);
  const table = [
    "import httpx",
    "import pyarrow as pa",
    "",
    `url = ${python(url("batches", { batch_size: 4096, shuffle: false, where: view.where }))}`,
    'response = httpx.get(url, headers={"Accept": "application/vnd.apache.arrow.stream"})',
    "frame = pa.ipc.open_stream(response.raise_for_status().content).read_pandas()",
  ];
  const quoted = (text) => `'${text.replaceAll("'", "%27")}'`;
  const curl = [
    `curl ${quoted(url("records", { limit: 3, where: view.where }))}`,
    `curl -H 'Accept: application/x-ndjson' ${quoted(url("batches", { steps: 1, where: view.where }))}`,
  ];
  return [
    h("p.faint", "These follow the filter of Records and the specs of Batch preview."),
    block("Train", client),
    block("Load into pandas", table),
    block("curl", curl),
  ];
}

function block(title, lines) {
  const code = h("pre", { tabindex: 0 }, lines.join("\n"));
  const copy = async ({ target }) => {
    getSelection().selectAllChildren(code); // The clipboard is closed to pages served over plain HTTP.
    const isCopied = await navigator.clipboard?.writeText(code.textContent).then(() => true, () => false);
    target.textContent = isCopied || document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
  };
  return [h("h2", title), h("div.card.snippet", code, button("Copy", copy, { class: "small" }))];
}
