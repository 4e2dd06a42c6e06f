// Whether a token let this browser in, and signing out.

import { get, request } from "./api.js";
import { button, h, loadInto } from "./dom.js";

export const isSignedIn = async (signal) => (await get("session", {}, signal)).signed_in;

/** The page is loaded again, so that nothing which the token allowed stays in it. */
async function signOut(signal) {
  await request("session", { method: "DELETE", signal });
  location.reload();
}

export function drawSession(element) {
  const outcome = h("span");
  const control = () => [outcome, button("Sign out", () => loadInto(outcome, signOut, { waiting: [], brief: true }))];
  loadInto(element, async (signal) => (await isSignedIn(signal)) && control(), { waiting: [], brief: true });
}
