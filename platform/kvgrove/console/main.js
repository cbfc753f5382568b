// The frame around the pages, and which page the address names.

import { can, impatient, session, signOut } from "./lib/api.js";
import { h, mount, redraw } from "./lib/dom.js";
import { polled, updates } from "./lib/live.js";
import { cachePage } from "./pages/cache.js";
import { overviewPage } from "./pages/overview.js";
import { playgroundPage } from "./pages/playground.js";
import { signInPage } from "./pages/sign-in.js";
import { tenantPage } from "./pages/tenant.js";
import { tenantsPage } from "./pages/tenants.js";
import { whatIfPage } from "./pages/what-if.js";
import { closeDialog, dialog } from "./widgets/dialog.js";
import { badge, button, empty, heading, select } from "./widgets/parts.js";

// A page takes a signal that aborts when it is left, and the rest of the address. It returns a view.
const PAGES = new Map([
  ["overview", ["Overview", overviewPage]],
  ["cache", ["Cache", cachePage]],
  ["what-if", ["What-if", whatIfPage]],
  [
    "tenants",
    ["Tenants", (signal, name) => (name ? tenantPage(signal, name) : tenantsPage(signal))],
  ],
  ["playground", ["Playground", playgroundPage]],
]);
const MISSING = ["Not found", () => () => [heading("Not found"), empty("There is no such page.")]];
const THEMES = [
  ["", "Auto theme"],
  ["light", "Light"],
  ["dark", "Dark"],
];
const STORED_THEME = "kvgrove-theme";

const health = polled(new AbortController().signal, async (signal) => {
  const response = await fetch("/health", { signal: impatient(signal) });
  return response.ok ? null : (await response.json()).error.message;
});
let open = null;

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

function currentPage() {
  const address = session.holder ? location.hash : null;
  if (open?.address === address) return open;
  open?.leaving.abort();
  closeDialog();
  const [, section = "overview", rest = ""] = address?.match(/^#\/([^/]+)\/?(.*)/) ?? [];
  const [title, page] = session.holder ? (PAGES.get(section) ?? MISSING) : ["Sign in", signInPage];
  const leaving = new AbortController();
  document.title = `${title} · kvgrove`;
  open = { address, section, leaving, view: page(leaving.signal, decoded(rest)) };
  return open;
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  localStorage.setItem(STORED_THEME, theme);
}

function status() {
  if (health.error) return badge("Unreachable", "bad");
  if (health.data === undefined) return null;
  return health.data
    ? h("span", { title: health.data }, badge("Not serving", "warn"))
    : badge("Serving", "good");
}

function masthead(section) {
  const link = ([name, [title]]) =>
    h("a", { href: `#/${name}`, "aria-current": name === section ? "page" : null }, title);
  const lacking = ["provision", "operate"].filter((scope) => !can(scope));
  return h(
    "header.masthead",
    h("span.brand", h("img", { src: "/console/icon.svg", alt: "" }), "kvgrove"),
    h("nav", { "aria-label": "Pages" }, [...PAGES].map(link)),
    h(
      "div.tools",
      lacking.length > 0 &&
        badge(lacking.length === 2 ? "Read-only key" : `No ${lacking[0]} scope`, "warn"),
      updates.paused ? badge("Updates paused", "warn") : status(),
      button(updates.paused ? "Resume" : "Pause", {
        tone: "quiet",
        title: "Live updates",
        onclick: () => (updates.paused = !updates.paused),
      }),
      select(document.documentElement.dataset.theme, setTheme, THEMES, { "aria-label": "Theme" }),
      button("Sign out", { tone: "quiet", title: session.holder.name, onclick: () => signOut() }),
    ),
  );
}

/** A new page takes the focus, as it would if it had been loaded. */
function arrive(main) {
  scrollTo(0, 0);
  (main.querySelector("[autofocus]") ?? main).focus({ preventScroll: true });
}

setTheme(localStorage.getItem(STORED_THEME) ?? "");
addEventListener("hashchange", redraw);
mount(document.getElementById("app"), () => {
  const { address, section, view } = currentPage();
  const main = h("main", { key: address, tabindex: -1, mounted: arrive }, view());
  return [session.holder && masthead(section), main, dialog()];
});
