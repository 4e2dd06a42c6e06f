// The filter's syntax, in short.

import { h } from "./dom.js";

const FORMS = [
  ["label == 1\n0.2 <= score < 0.8", "Compare with ==, !=, <, <=, > and >="],
  ['payment_type == "Cash"', "Text and class names need quotes"],
  ["a > 0 and not (b > 0 or c > 0)", "Join tests as in Python"],
  ['lang in ["en", "de"]', "One of a list"],
  ['contains(text, "cat")', "Some string holds this"],
  ['"red" in tags\nany(ids > 5)', "Some value of several passes"],
  ["len(ids) < 9", "How many values there are"],
  ["has(age)", "There is at least one"],
  ["`class label` == 1", "Backticks quote a name with spaces or signs"],
];

export function filterHelp() {
  const rows = FORMS.map(([example, meaning]) => h("tr", h("td", h("code", example)), h("td.faint", meaning)));
  const missing = h("p.faint", "A comparison with a missing value is false.");
  return h("div.card.help", { id: "filter-help", hidden: true }, h("table", h("tbody", rows)), missing);
}
