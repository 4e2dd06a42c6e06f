// The drawer, which shows one record or one row, and whose arrows step to its neighbours.

import { button, fill, h, loadInto } from "./dom.js";
import { go } from "./route.js";

const dialog = document.getElementById("detail");
const [title, notice, body] = [h("h2.grow"), h("div.step-notice"), h("div.stack")];
const arrows = [button("‹", () => move(-1)), button("›", () => move(1))];
let shown;
/** The directions of the step that is under way, and of those asked for since. */
let queued = [];

function move(direction) {
  if (queued.push(direction) === 1) advance(queued);
}

function advance(queue) {
  const [{ noun, step }, [direction]] = [shown, queue];
  const goOn = () => (queue.shift(), queue === queued && queue.length && advance(queue));
  async function load(signal) {
    let changes;
    try {
      changes = await step(direction, signal);
    } finally {
      if (!changes || signal.aborted) queue.length = 0;
    }
    if (!changes) return h("p.faint", { role: "status" }, `There is no ${direction < 0 ? "earlier" : "later"} ${noun}.`);
    if (signal.aborted) return;
    addEventListener("hashchange", goOn, { once: true });
    go(changes);
  }
  loadInto(notice, load, { waiting: [] });
}

fill(dialog, h("header.row", title, arrows, button("Close", () => dialog.close(), { autofocus: true })), notice, body);
dialog.addEventListener("close", () => {
  if (!shown || dialog.open) return;
  document.querySelector(`[data-${shown.noun}="${shown.number}"]`)?.focus(); // The arrows may have left the link that opened it.
  closeDrawer();
  go({ record: null, row: null });
});
dialog.addEventListener("click", (event) => event.target === dialog && event.offsetX < 0 && dialog.close());
addEventListener("keydown", (event) => {
  const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (event.repeat && queued.length) return; // Or the steps would go on after the key is let go.
  if (direction && dialog.open && !event.altKey && !event.metaKey && !event.target.closest("input, select, audio, video, .sign-in")) move(direction);
});

export function closeDrawer() {
  if (!shown) return;
  [shown, queued] = [null, []];
  dialog.close();
  for (const element of [notice, body]) loadInto(element, () => null, { waiting: [] });
}

/** `step(direction, signal)` gives the changes of view that lead to a neighbour, or null at either end. */
export function showDrawer(content) {
  const { noun, number, key, load } = content;
  if (shown?.key !== key) loadInto(notice, () => null, { waiting: [] });
  shown = content;
  dialog.ariaLabel = title.textContent = `${noun[0].toUpperCase()}${noun.slice(1)} ${number}`;
  ["Previous", "Next"].forEach((word, at) => (arrows[at].ariaLabel = `${word} ${noun}`));
  if (!dialog.open) dialog.showModal();
  loadInto(body, load, { key });
}
