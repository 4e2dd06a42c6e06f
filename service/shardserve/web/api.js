// Requests. Every URL is relative to the page, so the inspector works under a path prefix.

import { pause } from "./dom.js";
import { signIn } from "./signin.js";

export const datasetPath = (name) => `v1/datasets/${encodeURIComponent(name)}`;

/** A link from the server, made relative. */
export const local = (url) => url.slice(url.lastIndexOf("/v1/datasets/") + 1);

/** An array gives its parameter once for each item. */
export function withQuery(path, query) {
  const pairs = Object.entries(query).flatMap(([name, value]) => [value].flat().map((item) => [name, item]));
  const given = pairs.filter(([, value]) => value != null && value !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

/** The codes of problems which mean that the page's list of datasets is out of date. */
const STALE = ["snapshot_gone", "unknown_dataset", "indexing", "reindexing"];
/** Those that asking again cannot cure, besides a bad request. */
const LASTING = ["bad_data", "bad_feature", "bad_image", "damaged", "unknown_record"];

function unreachable() {
  throw Object.assign(new Error("The server cannot be reached."), { canRetry: true });
}

/** Signs in, and waits out a long scan, if it must. Its errors have the problem's `code`, and `canRetry`. */
export async function request(url, options) {
  const response = await fetch(url, options).catch(unreachable);
  if (response.ok) return response;
  if (response.status === 401) return signIn().then(() => request(url, options));
  const { code, detail } = (await response.json().catch(() => null)) ?? {};
  if (code === "computing") return pause(500).then(() => request(url, options));
  if (STALE.includes(code)) dispatchEvent(new Event("stale"));
  const canRetry = response.status !== 400 && !LASTING.includes(code);
  throw Object.assign(new Error(detail ?? `The server responded with ${response.status}.`), { code, canRetry });
}

export const get = async (path, query = {}, signal) => (await request(withQuery(path, query), { signal })).json().catch(unreachable);

export const getBytes = async (url, signal) => (await request(url, { signal })).arrayBuffer().catch(unreachable);

export async function post(path, body, signal) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body, signal };
  return (await request(path, options)).json().catch(unreachable);
}

/** A feature may be called "constructor" or "__proto__". */
export const own = (object, name) => (object && Object.hasOwn(object, name) ? object[name] : undefined);
