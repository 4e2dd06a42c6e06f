// The reader's place, which a redraw would lose: the focus, and how far tables are scrolled sideways.

const CONTROLS = "a[href], button, input, select, textarea, summary, [tabindex]";
const scrolled = new WeakMap();

const identity = (control) => `${control.tagName} ${control.ariaLabel ?? (control.name || control.title || control.textContent)}`;
const alike = (parent, wanted) => [...parent.querySelectorAll(CONTROLS)].filter((control) => identity(control) === wanted);

/** Calls `redraw`, which replaces the element's children, and finds the place again among the new ones. */
export function keepingPlace(element, redraw) {
  const lefts = scrolled.get(element) ?? scrolled.set(element, new Map()).get(element);
  for (const table of element.querySelectorAll(".scroll")) lefts.set(table.className, table.scrollLeft);
  const focused = document.activeElement;
  const wanted = element !== focused && element.contains(focused) && identity(focused);
  const number = wanted && alike(element, wanted).indexOf(focused);
  const top = focused?.closest(".scroll")?.scrollTop ?? 0;
  redraw();
  for (const table of element.querySelectorAll(".scroll")) table.scrollLeft = lefts.get(table.className) ?? 0;
  if (!wanted) return;
  const match = focused.isConnected ? focused : alike(element, wanted)[number];
  const target = (match?.disabled ? match.parentElement.querySelector(":enabled") : match) ?? element;
  if (target === element) element.tabIndex = -1;
  if (match) match.closest(".scroll")?.scrollTo({ top });
  target.focus({ preventScroll: true });
}
