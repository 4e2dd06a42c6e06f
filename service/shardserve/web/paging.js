// The order of the Records tab, and a record's neighbours in it.

import { wholeNumber } from "./route.js";

export const PAGE = 30;
const LEAST = { limit: 1, max_values: 1, max_bytes: 0 };

const filterOf = ({ where, search }) => ({ where, search });
export const isFiltered = (view) => Boolean(view.where || view.search);
export const queryOf = (view) => ({ ...filterOf(view), ...(view.sample ? { shuffle: true, seed: view.sample } : {}) });
export const pageOf = (position) => position - (position % PAGE) || null;

/** The changes of view that lead to the record before or after the view's, or null. `page` is the one shown, if any. */
export async function neighbour(source, view, page, direction, signal) {
  const at = (query, offset) => source.get("records", { ...query, ...LEAST, offset }, signal);
  const [index, offset] = [wholeNumber(view.record), wholeNumber(view.offset)];
  const place = page?.records.findIndex((record) => record.index === index) ?? -1;
  if (place >= 0) {
    const [position, beside] = [offset + place + direction, page.records[place + direction]];
    if (beside) return { record: beside.index };
    if (position < 0 || position >= page.total) return null;
    return { record: (await at(queryOf(view), position)).records[0].index, offset: direction > 0 ? position : Math.max(0, offset - PAGE) || null };
  }
  // A record that is not on the page has no known place in a shuffle, so it goes by stored order.
  const filter = filterOf(view);
  let [low, high] = isFiltered(view) ? [0, (await at(filter, 0)).total] : Array(2).fill(Math.min(index + (direction > 0), source.info.records));
  while (low < high) {
    const middle = Math.floor((low + high) / 2);
    if ((await at(filter, middle)).records[0].index < index + (direction > 0)) low = middle + 1;
    else high = middle;
  }
  const position = direction > 0 ? low : low - 1;
  const found = position >= 0 && (await at(filter, position)).records[0];
  return found ? { record: found.index, ...(page && !view.sample ? { offset: pageOf(position) } : {}) } : null;
}
