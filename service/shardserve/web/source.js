// One dataset as the tabs see it: its schema, and requests pinned to its fingerprint.

import { datasetPath, get, withQuery } from "./api.js";
import { pause } from "./dom.js";

export class Source {
  isClosed = false;
  #statistics;
  #onProgress;

  constructor(info, schema) {
    this.info = info;
    this.schema = schema;
    this.features = new Map(Object.entries({ ...schema.features, ...schema.partition_keys }));
    for (const [name, class_names] of Object.entries(schema.label_names)) this.features.set(name, { ...this.features.get(name), class_names });
  }

  url(route, query = {}) {
    const joining = /^records\b(?!.*raw$)/.test(route) && !query.whole && { join_bytes: true };
    return withQuery(`${datasetPath(this.info.name)}/${route}`, { ...query, ...joining, fingerprint: this.info.fingerprint });
  }

  get(route, query, signal) {
    return get(this.url(route, query), {}, signal);
  }

  /** Asking starts the server's computation. */
  statistics(onProgress) {
    this.#onProgress = onProgress ?? this.#onProgress;
    this.#statistics ??= this.#poll().catch((error) => {
      this.#statistics = null;
      throw error;
    });
    return this.#statistics;
  }

  async #poll() {
    while (!this.isClosed) {
      const statistics = await this.get("stats", { wait: 0.4, compare: false });
      if (statistics.status === "ready") return statistics;
      this.#onProgress?.(statistics.progress);
      await pause(100);
    }
    throw new Error("The dataset was closed.");
  }
}
