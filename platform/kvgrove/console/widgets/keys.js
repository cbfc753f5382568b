// A tenant's keys: list, add, rotate and revoke.

import { admin, getAll, session, url } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { date } from "../lib/format.js";
import { resource } from "../lib/live.js";
import { ask } from "./dialog.js";
import { showKey } from "./new-key.js";
import { button, card, field, input, loaded, select } from "./parts.js";
import { table } from "./table.js";

const GRACE = [
  ["0", "At once"],
  ["3600", "In an hour"],
  ["86400", "In a day"],
  ["604800", "In a week"],
];
const ACCESS = [
  ["", "All scopes"],
  ["inference", "Only inference"],
  ["usage", "Only usage"],
  ["cache", "Only cache"],
  ["inference usage", "Inference and usage"],
];

export function keysCard(signal, tenant) {
  const path = url`/tenants/${tenant}/keys`;
  const keys = resource(signal, () => getAll(path, signal));

  async function make(route, body) {
    showKey(tenant, (await admin("POST", route, body)).api_key);
    keys.refresh();
  }

  function add() {
    let name = "";
    let access = "";
    ask("New key", {
      verb: "Create key",
      body: () => [
        field(
          "Label",
          input(name, (text) => (name = text), { placeholder: "default" }),
        ),
        field(
          "Scopes",
          select(access, (each) => (access = each), ACCESS),
        ),
      ],
      work: () =>
        make(path, {
          name: name.trim() || "default",
          scopes: access ? access.split(" ") : undefined,
        }),
    });
  }

  function rotate(key) {
    let seconds = "3600";
    const hint = "The key gets a new secret, and keeps its quota and usage";
    ask(`Rotate ${key.hint}`, {
      verb: "Rotate key",
      body: () =>
        field(
          "The old secret stops working",
          select(seconds, (each) => (seconds = each), GRACE),
          hint,
        ),
      work: () => make(path + url`/${key.id}/rotate`, { grace_seconds: Number(seconds) }),
    });
  }

  function revoke(key) {
    ask(`Revoke ${key.hint}`, {
      verb: "Revoke key",
      tone: "danger",
      body: () =>
        h(
          "p",
          "New requests with ",
          h("bdi.name", key.name),
          " will be refused. This cannot be undone.",
        ),
      async work() {
        await admin("DELETE", path + url`/${key.id}`);
        if (session.tenantKeys.get(tenant)?.endsWith(key.hint.split(".").at(-1)))
          session.tenantKeys.delete(tenant);
        await keys.refresh();
      },
    });
  }

  const act = (label, key, work) =>
    button(label, {
      tone: "quiet",
      scope: "provision",
      "aria-label": `${label} ${key.name}`,
      onclick: () => work(key),
    });
  const list = table({
    label: "keys",
    name: (key) => `${key.name} ${key.hint} ${key.id}`,
    pageRows: 6,
    none: "It has no key, so it cannot send requests.",
    columns: [
      { title: "Label", cell: (key) => h("bdi", key.name) },
      { title: "Key", cell: (key) => h("code", key.hint) },
      { title: "Scopes", cell: (key) => key.scopes.join(", ") },
      { title: "Expires", cell: (key) => (key.expires_at ? date(key.expires_at) : "Never") },
      {
        title: "Actions",
        number: true,
        cell: (key) => [act("Rotate", key, rotate), act("Revoke", key, revoke)],
      },
    ],
  });

  return () =>
    card(
      "Keys",
      { tools: button("New key", { scope: "provision", onclick: add }) },
      loaded(keys, list),
    );
}
