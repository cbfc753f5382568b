import { session, signIn } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { action } from "../lib/live.js";
import { button, failure, field, input } from "../widgets/parts.js";

export function signInPage() {
  let key = session.key ?? "";
  const signingIn = action(() => signIn(key.trim()));
  if (key) signingIn.run();

  return () =>
    h(
      "form.card.stack.sign-in",
      { onsubmit: signingIn.run },
      h("h1.brand", h("img", { src: "/console/icon.svg", alt: "" }), "kvgrove"),
      field(
        "Admin key",
        input(key, (text) => (key = text), { type: "password", required: true, autofocus: true }),
        [
          "The first start printed it, unless ",
          h("code", "KVGROVE_ADMIN_KEY"),
          " is set. This tab keeps it until you close it.",
        ],
      ),
      !signingIn.busy && failure(signingIn.error ?? session.problem),
      button("Sign in", { tone: "primary", busy: signingIn.busy }),
    );
}
