// One modal dialog at a time. The browser traps the focus in it, and closes it on Escape.

import { session } from "../lib/api.js";
import { h, redraw } from "../lib/dom.js";
import { action } from "../lib/live.js";
import { button, failure } from "./parts.js";

let current = null;
let opened = 0;

export function openDialog(title, view) {
  const opener = current?.opener ?? document.activeElement;
  current = { title, view, opener, card: opener.closest("section"), key: ++opened };
  redraw();
}

export function closeDialog() {
  if (!current) return;
  const { opener, card } = current;
  current = null;
  redraw();
  // The dialog may have removed the row that opened it.
  queueMicrotask(() => (opener.isConnected ? opener : card?.querySelector("button"))?.focus());
}

export function dialog() {
  if (!current) return null;
  const { title, view, key } = current;
  const props = { key, "aria-label": title, onclose: closeDialog };
  return h("dialog", { ...props, mounted: (node) => node.showModal() }, h("h2", title), view());
}

/** A form in a dialog. It closes once `work` has succeeded, unless that opened another. */
export function ask(title, { body, verb, tone = "primary", work }) {
  const doing = action(async () => {
    const asked = current;
    try {
      await work();
    } catch (error) {
      // Closing the dialog does not call a request back, so silence would pass for success.
      if (!current && session.holder) current = asked;
      throw error;
    }
    if (current === asked) closeDialog();
  });
  openDialog(title, () =>
    h(
      "form.stack",
      { onsubmit: doing.run },
      body(),
      failure(doing.error),
      h(
        "div.tools.end",
        button("Cancel", { onclick: closeDialog }),
        button(verb, { tone, busy: doing.busy }),
      ),
    ),
  );
}
