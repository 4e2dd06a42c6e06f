// A dataset's page: its facts, its troubles and its tabs.

import { datasetPath, get } from "./api.js";
import { matchLabelSwitches } from "./boxes.js";
import { recordDrawer } from "./detail.js";
import { failure, fill, h, loadInto, state } from "./dom.js";
import { closeDrawer, showDrawer } from "./drawer.js";
import { byteSize, grouped, KINDS } from "./format.js";
import { status } from "./overview.js";
import { previewTab } from "./preview.js";
import { recordsTab } from "./records.js";
import { changed, current } from "./route.js";
import { schemaTab } from "./schema.js";
import { shardsTab } from "./shards.js";
import { snippetTab } from "./snippet.js";
import { Source } from "./source.js";

/** Each makes {element, show(view)} from a Source, and may add `page()` for a record's arrows, or its own `drawer(view)`. */
const TABS = new Map([
  ["records", ["Records", recordsTab]],
  ["schema", ["Schema", schemaTab]],
  ["shards", ["Shards", shardsTab]],
  ["preview", ["Batch preview", previewTab]],
  ["code", ["Code", snippetTab]],
]);

export class DatasetPage {
  #info;
  #source;
  #isClosed = false;
  #tabs = new Map();
  #links = [...TABS].map(([, [label]]) => h("a", label));
  #body = h("div");
  #panel = h("div");

  constructor(info) {
    this.#info = info;
    this.name = info.name;
    const notices = [
      info.error && failure(new Error(info.error)),
      !info.error && info.damage_count > 0 && h("div.notice.warning", "Damaged records are left out; Shards lists them."),
      info.warnings.map((warning) => h("div.notice.warning", warning)),
    ];
    const waiting = info.status === "indexing" && state(h("p", "Indexing the shards…"), h("progress", { value: info.progress }));
    const tabs = info.fingerprint && [h("nav.tabs", { "aria-label": "Views" }, this.#links), this.#body];
    this.element = h("div.stack", heading(info), notices, waiting, tabs);
  }

  shows(info) {
    return JSON.stringify(info) === JSON.stringify(this.#info);
  }

  close() {
    this.#isClosed = true;
    if (this.#source) this.#source.isClosed = true;
  }

  show(view) {
    const { name, fingerprint } = this.#info;
    if (!fingerprint) return;
    [...TABS.keys()].forEach((tab, place) => {
      this.#links[place].href = changed({ tab, record: null, row: null });
      this.#links[place].ariaCurrent = tab === tabOf(view) ? "page" : null;
    });
    if (this.#source) return this.#showTab(view);
    const open = async (signal) => {
      this.#source = new Source(this.#info, await get(`${datasetPath(name)}/schema`, { fingerprint }, signal));
      if (!this.#isClosed) this.#showTab(current());
      return this.#panel;
    };
    loadInto(this.#body, open, { key: "schema" });
  }

  #showTab(view) {
    const chosen = tabOf(view);
    if (!this.#tabs.has(chosen)) this.#tabs.set(chosen, TABS.get(chosen)[1](this.#source));
    const tab = this.#tabs.get(chosen);
    if (tab.element.parentNode !== this.#panel) fill(this.#panel, tab.element);
    matchLabelSwitches();
    tab.show?.(view);
    const content = recordDrawer(this.#source, view, tab.page) || tab.drawer?.(view);
    if (content) showDrawer(content);
    else closeDrawer();
  }
}

const tabOf = (view) => (TABS.has(view.tab) ? view.tab : "records");

function heading(info) {
  const count = (number, noun) => h("span", h("b", grouped(number)), ` ${noun}${number === 1 ? "" : "s"}`);
  return h(
    "div",
    h("div.row", h("h1", info.name), status(info)),
    h(
      "div.facts",
      info.records != null && count(info.records, "record"),
      count(info.shards, "shard"),
      h("span", h("b", byteSize(info.bytes))),
      info.kind && h("span", KINDS[info.kind]),
    ),
  );
}
