// Asking for a token when the server wants one. It responds with a cookie that scripts cannot read.

import { failure, fill, form, h } from "./dom.js";

let signingIn;

/** Resolves once a token has been accepted. Requests that fail together share one form. */
export function signIn() {
  return (signingIn ??= new Promise(ask).finally(() => (signingIn = null)));
}

function ask(resolve) {
  const notice = h("div");
  const input = h("input", { name: "token", type: "password", required: true, autocomplete: "current-password", "aria-label": "Token" });

  async function submit({ token }) {
    const headers = { Authorization: `Bearer ${token.trim()}` };
    const response = await fetch("session", { method: "POST", headers }).catch(() => null);
    if (response?.ok) {
      dialog.remove();
      return resolve();
    }
    const problem = await response?.json().catch(() => null);
    const reason = response?.status === 401 ? "That token is not accepted." : problem?.detail;
    fill(notice, failure(new Error(reason ?? "The token could not be sent.")));
    input.select();
  }

  const account = h("input", { autocomplete: "username", value: "token", hidden: true }); // For password managers.
  const fields = form("form.stack", submit, h("h1", "Sign in"), h("p.faint", "This server needs a token."), account, input, notice, h("button.primary", "Sign in"));
  const dialog = h("dialog.card.sign-in", { "aria-label": "Sign in", onclose: () => dialog.isConnected && dialog.showModal() }, fields);
  document.body.append(dialog);
  dialog.showModal();
}
