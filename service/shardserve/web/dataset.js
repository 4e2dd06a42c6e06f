// A dataset's page: its facts, its troubles and its tabs.

import { datasetPath, get } from "./api.js";
import { showDetail } from "./detail.js";
import { failure, fill, h, state } from "./dom.js";
import { byteSize, grouped, KINDS } from "./format.js";
import { status } from "./overview.js";
import { previewTab } from "./preview.js";
import { recordsTab } from "./records.js";
import { changed } from "./route.js";
import { schemaTab } from "./schema.js";
import { shardsTab } from "./shards.js";
import { snippetTab } from "./snippet.js";
import { Source } from "./source.js";

/** Each makes {element, show(view)} from a Source. */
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
  #body = h("div", state("Loading…"));

  constructor(info) {
    this.#info = info;
    const notices = [
      info.error && failure(new Error(info.error)),
      !info.error && info.damage_count > 0 && h("div.notice.warning", "Damaged records are left out; Shards lists them."),
      info.warnings.map((warning) => h("div.notice.warning", warning)),
    ];
    const waiting = info.status === "indexing" && state(h("p", "Indexing the shards…"), h("progress", { value: info.progress }));
    const tabs = info.fingerprint && [h("nav.tabs", { "aria-label": "Views" }, this.#links), this.#body];
    this.element = h("div.stack", heading(info), notices, waiting, tabs);
  }

  shows({ name, status, progress, fingerprint }) {
    const info = this.#info;
    return name === info.name && status === info.status && progress === info.progress && fingerprint === info.fingerprint;
  }

  close() {
    this.#isClosed = true;
    this.#source?.then((source) => (source.isClosed = true), () => {});
  }

  async show(view) {
    const { name, fingerprint } = this.#info;
    if (!fingerprint) return;
    const chosen = TABS.has(view.tab) ? view.tab : "records";
    [...TABS.keys()].forEach((tab, place) => {
      this.#links[place].href = changed({ tab, record: null });
      this.#links[place].ariaCurrent = tab === chosen ? "page" : null;
    });
    this.#source ??= get(`${datasetPath(name)}/schema`, { fingerprint }).then((schema) => new Source(this.#info, schema));
    try {
      const source = await this.#source;
      if (this.#isClosed) return;
      if (!this.#tabs.has(chosen)) this.#tabs.set(chosen, TABS.get(chosen)[1](source));
      const tab = this.#tabs.get(chosen);
      if (!tab.element.isConnected) fill(this.#body, tab.element);
      await tab.show?.(view);
      if (!this.#isClosed) showDetail(source, tab.indices?.() ?? []);
    } catch (error) {
      this.#source = null;
      fill(this.#body, failure(error));
    }
  }
}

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
