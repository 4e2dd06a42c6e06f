// Requests. Every URL is relative to the page, so the inspector works under a path prefix.

import { pause } from "./dom.js";
import { signIn } from "./signin.js";

export const datasetPath = (name) => `v1/datasets/${encodeURIComponent(name)}`;

/** A link from the server, made relative. */
export const local = (url) => url.slice(url.lastIndexOf("/v1/datasets/") + 1);

export function withQuery(path, query) {
  const pairs = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return pairs.length ? `${path}?${new URLSearchParams(pairs)}` : path;
}

export async function request(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) return signIn().then(() => request(url, options));
  const problem = await response.json().catch(() => ({}));
  if (problem.code === "computing") return pause(500).then(() => request(url, options));
  const advice = problem.code === "snapshot_gone" ? " Reload the page." : "";
  throw new Error((problem.detail ?? `The server responded with ${response.status}.`) + advice);
}

export const get = async (path, query = {}) => (await request(withQuery(path, query))).json();

export async function post(path, body) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body };
  return (await request(path, options)).json();
}

/** A feature may be called "constructor" or "__proto__". */
export const own = (object, name) => (object && Object.hasOwn(object, name) ? object[name] : undefined);
