// The view lives in the URL's fragment, so that it can be shared, reloaded and gone back to.

export const current = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export function href(view) {
  return `#${new URLSearchParams(Object.entries(view).filter(([, value]) => value != null && value !== ""))}`;
}

export const changed = (changes) => href({ ...current(), ...changes });

/** Going to the view that is shown draws it again, which repeats whatever failed to load. */
export function go(changes) {
  const before = location.hash;
  location.hash = changed(changes);
  if (location.hash === before) dispatchEvent(new Event("hashchange"));
}

/** Those parts of a view that decide some content, as its key for `loadInto`. */
export const keyOf = (view, ...names) => JSON.stringify(names.map((name) => view[name]));

export function wholeNumber(text, otherwise = 0) {
  return /^\d{1,15}$/.test(text ?? "") ? Number(text) : otherwise;
}
