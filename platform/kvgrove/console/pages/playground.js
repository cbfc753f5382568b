import { session } from "../lib/api.js";
import { chat } from "../lib/chat.js";
import { h, redraw } from "../lib/dom.js";
import { capitalised, count, milliseconds, typed, words } from "../lib/format.js";
import { action } from "../lib/live.js";
import { bar, colourLegend } from "../widgets/bars.js";
import { button, card, empty, failure, field, heading, input } from "../widgets/parts.js";
import { CACHED, COMPUTED } from "../widgets/traffic.js";

const SYSTEM = "You are a helpful assistant. Answer in one or two short sentences, in plain words.";

const missingSnapshot = ({ matched_tokens: matched, resumed_tokens: resumed }) =>
  `It matched ${count(matched)} tokens and resumed after ${count(resumed)}. `;

function accountOf({ cache, timings, prompt_tokens: promptTokens }) {
  const use = { ...cache, computed_tokens: promptTokens - cache.cached_tokens };
  const parts = [CACHED, COMPUTED].map((each) => ({
    ...each,
    value: each.of(use),
    figure: count(each.of(use)),
  }));
  const firstToken = milliseconds(timings.prepare_ms + timings.queue_ms + timings.prefill_ms);
  return h(
    "div.account",
    bar(parts, promptTokens),
    h("div.spread", colourLegend(parts), h("p.note", `First token in ${firstToken}`)),
    cache.remedy &&
      h(
        "p.note",
        h("b", `${capitalised(words(cache.miss_reason))} at ${cache.diverged_at}. `),
        cache.miss_reason === "no_snapshot" && missingSnapshot(cache.missing_snapshot),
        `${capitalised(cache.remedy)}.`,
      ),
  );
}

function whyNoText({ open, reasoning }) {
  if (open) return reasoning ? "Thinking…" : "Waiting for the first token…";
  return reasoning ? "It ended while reasoning. Allow more tokens to get an answer." : "No text";
}

const turnView = (turn, index) =>
  h(
    "li.turn",
    { "aria-label": `Turn ${index + 1}` },
    h("p.question", turn.question),
    turn.reasoning !== "" && h("p.answer.note", h("b", "Reasoning: "), turn.reasoning),
    h("p.answer", turn.answer || h("span.note", whyNoText(turn))),
    turn.record ? accountOf(turn.record) : !turn.open && h("p.note", "Stopped before the end."),
  );

/** `tenant` names one whose key was just made. */
export function playgroundPage(signal, tenant) {
  const made = session.tenantKeys;
  let key = made.get(tenant) ?? [...made.values()].at(-1) ?? "";
  let [system, maxTokens, question, turns, stopping] = [SYSTEM, "64", "", [], null];

  const sending = action(async () => {
    const messages = [
      ...(system ? [{ role: "system", content: system }] : []),
      ...turns.flatMap((turn) => [
        { role: "user", content: turn.question },
        { role: "assistant", content: turn.answer },
      ]),
      { role: "user", content: question },
    ];
    const turn = { question, reasoning: "", answer: "", open: true };
    [question, turns, stopping] = ["", [...turns, turn], new AbortController()];
    const onDelta = ({ reasoning, content }) => {
      turn.reasoning += reasoning ?? "";
      turn.answer += content ?? "";
      redraw();
    };
    try {
      const fields = { messages, max_tokens: typed(maxTokens) };
      turn.record = await chat(
        key.trim(),
        fields,
        onDelta,
        AbortSignal.any([signal, stopping.signal]),
      );
    } catch (error) {
      // A turn that got no reply goes back to its field.
      if (!turn.answer) [question, turns] = [question || turn.question, turns.slice(0, -1)];
      throw error;
    } finally {
      turn.open = false;
    }
  });

  function setup() {
    const owner = [...made].find(([, each]) => each === key)?.[0];
    const keyHint = owner
      ? ["The key just made for ", h("bdi.name", owner), ". Requests count as its own."]
      : [
          "Paste one, or make one under ",
          h("a", { href: "#/tenants" }, "Tenants"),
          ". An admin key cannot send requests.",
        ];
    const oninput = (event) => (system = event.target.value);
    return [
      field(
        "Tenant's key",
        input(key, (text) => (key = text), { type: "password", required: true, autofocus: !key }),
        keyHint,
      ),
      field(
        "System prompt",
        h("textarea", { rows: 6, value: system, oninput }),
        "Edit it between turns to see a miss, and its reason.",
      ),
      field(
        "Most tokens in a reply",
        input(maxTokens, (text) => (maxTokens = text), { inputmode: "numeric", required: true }),
      ),
    ];
  }

  function conversation() {
    const props = {
      required: true,
      autofocus: Boolean(key),
      placeholder: "Ask something",
      "aria-label": "Message",
    };
    return [
      turns.length
        ? h("ol.turns", turns.map(turnView))
        : empty("Send a message, then another. The second finds the first in the cache."),
      failure(sending.error),
      h(
        "div.row",
        input(question, (text) => (question = text), props),
        sending.busy && button("Stop", { onclick: () => stopping.abort() }),
        button("Send", { tone: "primary", busy: sending.busy }),
      ),
    ];
  }

  const tools = () =>
    button("Start over", {
      tone: "quiet",
      disabled: sending.busy || !turns.length,
      onclick: () => (turns = []),
    });
  return () => [
    heading("Playground"),
    h(
      "form.playground",
      { onsubmit: sending.run },
      card("Request", {}, setup()),
      card("Conversation", { tools: tools() }, conversation()),
    ),
  ];
}
