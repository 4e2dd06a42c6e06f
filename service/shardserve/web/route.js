// The view lives in the URL's fragment, so that it can be shared, reloaded and gone back to.

export const current = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export function href(view) {
  return `#${new URLSearchParams(Object.entries(view).filter(([, value]) => value != null && value !== ""))}`;
}

export const changed = (changes) => href({ ...current(), ...changes });

export function go(changes) {
  location.hash = changed(changes);
}

export function wholeNumber(text, otherwise = 0) {
  return /^\d{1,15}$/.test(text ?? "") ? Number(text) : otherwise;
}
