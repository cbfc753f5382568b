// What is being loaded or done, with its outcome. Each change redraws the page.

import { redraw } from "./dom.js";

export const updates = { paused: false };

const POLL_MS = 2000;
const REST_FACTOR = 4; // a slow answer is asked for less often

/** Loads now, and again on `refresh()`, until `signal` aborts. A failure keeps the last data. */
export function resource(signal, load) {
  let latest = 0;
  const state = {
    data: undefined,
    error: null,
    async refresh() {
      const turn = ++latest;
      const outcome = await load(signal).then(
        (data) => ({ data, error: null }),
        (error) => ({ error }),
      );
      if (turn !== latest || signal.aborted) return;
      Object.assign(state, outcome);
      redraw();
    },
  };
  state.first = state.refresh();
  return state;
}

/** A resource that keeps itself fresh while the tab is visible. */
export function polled(signal, load) {
  const state = resource(signal, load);
  state.first.then(async () => {
    for (let restMs = POLL_MS; ;) {
      await new Promise((resolve) => setTimeout(resolve, restMs));
      if (signal.aborted) return;
      const start = performance.now();
      if (!document.hidden && !updates.paused) await state.refresh();
      restMs = Math.max(POLL_MS, REST_FACTOR * (performance.now() - start));
    }
  });
  return state;
}

/** Work that a person starts, one at a time. */
export function action(work) {
  const state = {
    busy: false,
    error: null,
    async run(...values) {
      if (state.busy) return;
      Object.assign(state, { busy: true, error: null });
      redraw();
      try {
        await work(...values);
      } catch (error) {
        if (error.name !== "AbortError") state.error = error;
      }
      state.busy = false;
      redraw();
    },
  };
  return state;
}
