// The batch that the address describes. The preview and the snippets are all written from this one plan.

import { own } from "./api.js";
import { number, parseArguments } from "./literals.js";
import { isPair, readJson, SPECS } from "./specs.js";

/** Ways to cut records into rows: the arguments of each `Dataset` method, and an example. */
export const CUTS = {
  windows: [["ranges", "stride", "edges"], '{"action": (0, 8)}, stride=1, edges="repeat"'],
  chunks: [["features", "length", "separator", "overlap"], '"input_ids", 2048, separator=2'],
};

const fields = (given) => new Map(Object.entries(given).filter(([, value]) => value != null));

/** Batch size, seed, epoch and step, as BigInts: a seed may be too large for a number. */
export function orderOf(view) {
  const whole = (name, otherwise) => [name, /^-?\d+$/.test(view[name] ?? "") ? BigInt(view[name]) : otherwise];
  return Object.fromEntries([whole("batch_size", 16n), whole("seed", 0n), whole("epoch", 0n), whole("step", 0n)]);
}

/** Each transform's name, and its options as text. */
export const transformsOf = (view) => readJson(view.apply ?? "[]", "transforms", (found) => found.every(isPair));

/** The whole call may be pasted too, as in `ss.Image(224)`. */
function parse(what, callee, text, names) {
  const inner = new RegExp(`^\\s*(?:\\w+\\.)?${callee}\\((.*)\\),?\\s*$`).exec(text)?.[1];
  try {
    return parseArguments(inner ?? text, names);
  } catch (error) {
    throw new Error(`In the options of ${what}: ${error.message}.`);
  }
}

export function planOf(view, specs) {
  const spec = ([name, [kind, text]]) => [name, { kind, options: parse(`“${name}”`, kind, text, SPECS[kind][0]) }];
  const transform = ([name, text]) => ({ name, options: parse(`the transform “${name}”`, "Apply", text, []) });
  const method = own(CUTS, view.rows) && view.rows;
  return {
    specs: new Map(Object.entries(specs).map(spec)),
    where: view.where?.trim() || null,
    cut: method && { method, options: parse(method, method, view.cut ?? "", CUTS[method][0]) },
    transforms: transformsOf(view).map(transform),
    ...orderOf(view),
  };
}

function cutOp({ method, options }) {
  const [names, example] = CUTS[method];
  const unknown = [...options.keys()].find((name) => !names.includes(name));
  if (unknown) throw new Error(`There is no option ${unknown} of ${method}, which takes ${names.join(", ")}.`);
  const { ranges, features, separator, ...rest } = Object.fromEntries(options);
  if (method === "windows" ? !(ranges instanceof Map) : !features || !rest.length) throw new Error(`The options of ${method} should look like ${example}`);
  if (method === "windows") return fields({ op: method, features: ranges, ...rest });
  const listed = [features].flat();
  const separators = separator == null ? null : listed.map((name) => (separator instanceof Map ? separator.get(name) : separator));
  if (separators && (separators.includes(undefined) || separator.size > listed.length)) throw new Error("separator needs a value for each feature of the chunks, and no others.");
  return fields({ op: method, features: listed, ...rest, separators });
}

function applyOp({ name, options }) {
  const rest = new Map([...options].filter(([option]) => option !== "on_error"));
  return fields({ name, options: rest, on_error: options.get("on_error") });
}

export const opsOf = ({ where, cut }) => [where && fields({ op: "where", expression: where }), cut && cutOp(cut)].filter(Boolean);

function sharedFields({ specs, transforms, batch_size, seed, epoch }) {
  const features = new Map([...specs].map(([name, { kind, options }]) => [name, new Map([["spec", kind], ...options])]));
  const apply = transforms.length ? transforms.map(applyOp) : null;
  return { features, apply, batch_size: number(batch_size), seed: number(seed), epoch: number(epoch) };
}

export const positionOf = (plan) => plan.step * plan.batch_size;

/** The body of `POST /preview`. */
export const previewBody = (plan, row) => fields({ ops: opsOf(plan), ...sharedFields(plan), step: number(plan.step), row });

/** The body of `POST /v1/batches`, for the same batch. */
export function batchesBody(plan, dataset) {
  const view = fields({ dataset, ops: opsOf(plan) });
  return fields({ view, ...sharedFields(plan), position: number(positionOf(plan)), steps: 1 });
}
