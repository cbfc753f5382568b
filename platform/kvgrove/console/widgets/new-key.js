// Shows a key that was just made. The server cannot show it again.

import { session, url } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { closeDialog, openDialog } from "./dialog.js";
import { button, field } from "./parts.js";

export function showKey(tenant, key) {
  session.tenantKeys.set(tenant, key);
  let [box, label] = [null, "Copy"];

  async function copy() {
    box.select();
    try {
      await navigator.clipboard.writeText(key);
      label = "Copied";
    } catch {
      label = "Press Ctrl-C"; // only HTTPS and loopback get a clipboard
    }
  }

  const base = h("code", `${location.origin}/v1`);
  const props = { readonly: true, value: key, mounted: (node) => (box = node) };
  openDialog("Save this key", () =>
    h(
      "div.stack",
      h("p", "It is shown only once. With it, ", h("bdi.name", tenant), " can call ", base, "."),
      h("div.row", field("API key", h("input.mono", props)), button(label, { onclick: copy })),
      h(
        "div.tools.end",
        h("a.button", { href: url`#/playground/${tenant}` }, "Try it in the playground"),
        button("Done", { tone: "primary", onclick: closeDialog }),
      ),
    ),
  );
}
