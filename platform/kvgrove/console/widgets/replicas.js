// The replicas, as GET /admin/replicas has them.

import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { NONE, duration, words } from "../lib/format.js";
import { polled } from "../lib/live.js";
import { rate } from "./bars.js";
import { badge, card, loaded, notice } from "./parts.js";
import { figures, table } from "./table.js";
import { tenantLink } from "./tenant.js";

const TONES = { serving: "good", failed: "bad" };

export function replicasCard(signal) {
  const replicas = polled(signal, () => get("/replicas", signal));
  const list = table({
    label: "replicas",
    pageRows: 8,
    none: "No replica has started yet.",
    columns: [
      {
        title: "Replica",
        cell: (row) => (row.role === "prefill" ? `${row.name} (prefill)` : row.name),
      },
      { title: "State", cell: (row) => badge(row.state, TONES[row.state] ?? "warn") },
      { title: "Device", cell: (row) => row.device ?? NONE },
      { title: "Serves", cell: (row) => (row.tenant ? tenantLink(row.tenant) : "All") },
      figures("Running", (row) => row.running_sequences),
      figures("Waiting", (row) => row.waiting_sequences),
      figures(
        "Pool filled",
        (row) => (row.capacity_tokens ? 1 - row.free_tokens / row.capacity_tokens : null),
        rate,
      ),
      figures("Hit rate", (row) => (row.prompt_tokens ? row.hit_rate : null), rate),
      figures("Restarts", (row) => row.restarts),
      figures(
        "Up for",
        (row) => row.uptime_seconds,
        (seconds) => (seconds == null ? NONE : duration(seconds)),
      ),
    ],
  });
  const fault = (row) => notice("bad", [h("b", `Replica ${row.name}: `), row.error]);
  const view = ({ data }) => [
    list(data),
    data.filter((row) => row.error && row.state !== "serving").map(fault),
  ];

  return () => {
    const note =
      replicas.data && `Since each one's start. Routing: ${words(replicas.data.routing_policy)}`;
    return card("Replicas", { note }, loaded(replicas, view));
  };
}
