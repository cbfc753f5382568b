// The small parts that every page is made of.

import { can } from "../lib/api.js";
import { h } from "../lib/dom.js";

export const heading = (title, ...tools) => h("div.heading", h("h1", title), h("div.tools", tools));

export const card = (title, { note, tools }, ...body) =>
  h(
    "section.card",
    { "aria-label": title },
    h("header", h("div", h("h2", title), note && h("p.note", note)), h("div.tools", tools)),
    body,
  );

export const tile = (label, figure, note) =>
  h(
    "div.tile",
    { role: "group", "aria-label": label },
    h("h2", label),
    h("p.figure", figure),
    h("p.note", note),
  );

const QUOTED = /(`[^`]+`|(?<!\w)(?:'[^']*'|"[^"]*"))/;

/** The server's messages put fields between backticks, and what a person typed between quotes. */
export const prose = (text) =>
  text
    .split(QUOTED)
    .map((part, index) => (index % 2 && part[0] === "`" ? h("code", part.slice(1, -1)) : part));

export const notice = (tone, text, ...tools) =>
  h(
    "div.notice",
    { "data-tone": tone, role: tone === "bad" ? "alert" : "status" },
    h("p", text),
    h("div.tools", tools),
  );

export const failure = (error, ...tools) => error && notice("bad", prose(error.message), ...tools);
export const empty = (...text) => h("p.empty", text);
export const badge = (text, tone) => h("span.badge", { "data-tone": tone }, text);

/** Draws a resource, or says why it cannot. Data that is out of date stays, and says so. */
export function loaded(resource, view) {
  const { data, error } = resource;
  const retry = button("Try again", { onclick: resource.refresh });
  if (data === undefined) {
    return failure(error, retry) ?? h("p.empty.loading", { role: "status" }, "Loading…");
  }
  const stale = error && { message: `${error.message} What follows is out of date.` };
  return [failure(stale, retry), view(data)];
}

/**
 * Without an `onclick` it submits its form. It needs the key to have `scope`. While it is `busy`
 * it is not disabled, since that would take the focus from it.
 */
export function button(label, { tone, scope, busy, disabled, ...props } = {}) {
  const lacking = scope && !can(scope);
  return h(
    "button.button",
    {
      type: props.onclick ? "button" : "submit",
      "data-tone": tone,
      "aria-busy": busy || null,
      disabled: Boolean(lacking || disabled),
      ...props,
      title: lacking ? `This key lacks the ${scope} scope.` : props.title,
    },
    label,
  );
}

export const field = (label, control, hint) =>
  h("div.field", h("label", h("span", label), control), hint && h("p.note", hint));

export const input = (value, onValue, props) =>
  h("input", {
    autocomplete: "off",
    spellcheck: "false",
    ...props,
    value,
    oninput: (event) => onValue(event.target.value),
  });

/** `options` are pairs of a value and its label. */
export const select = (value, onValue, options, props) =>
  h(
    "select",
    { ...props, value, onchange: (event) => onValue(event.target.value) },
    options.map(([each, label]) => h("option", { key: each, value: each }, label)),
  );
