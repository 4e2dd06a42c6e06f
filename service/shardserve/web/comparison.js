// Comparing a dataset with its sibling splits, on the Schema tab.

import { button, h, loadInto, pause, select } from "./dom.js";
import { byteSize } from "./format.js";

/** Comparing reads the siblings. Up to this size in all, that is done unasked. */
const SMALL_SIBLINGS_BYTES = 2e9;

/** `onChange(statistics, sibling)` gets the whole statistics, and the name of the split to overlay, if any. */
export function comparisonPanel(source, siblings, onChange) {
  const element = h("div.comparison");
  const names = Object.keys(siblings);
  const bytes = Object.values(siblings).reduce((sum, size) => sum + size, 0);
  const subject = names.length > 3 ? `${names.length} other splits` : names.join(", ");
  const bar = h("progress");

  async function compare(signal) {
    let statistics;
    while ((statistics = await source.get("stats", { wait: 0.4 }, signal)).status !== "ready") {
      if (source.isClosed) return null;
      bar.value = statistics.progress;
      await pause(100);
    }
    const compared = Object.keys(statistics.comparisons);
    const onchange = ({ target }) => onChange(statistics, compared[target.selectedIndex]);
    const clear = compared.filter((name) => !statistics.shared[name]); // The others are among the warnings.
    onChange(statistics, compared[0]);
    return h(
      "div.stack",
      clear.length > 0 && h("div.notice.ready", clear.map((name) => h("div", statistics.comparisons[name].summary))),
      h("div.row", h("span.key", source.info.name), h("label", h("span.key.sibling", "Overlay"), select([...compared, "(none)"], compared[0], { onchange }))),
    );
  }

  const start = () => loadInto(element, compare, { waiting: h("div.row.faint", { role: "status" }, bar, `Comparing with ${subject}…`) });
  if (bytes <= SMALL_SIBLINGS_BYTES) start();
  else element.append(h("div.row.faint", `Not compared with ${subject}: that reads ${byteSize(bytes)}.`, button("Compare", start, { class: "small" })));
  return element;
}
