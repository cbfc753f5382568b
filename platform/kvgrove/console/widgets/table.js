// A table that sorts, searches and pages, so that it draws few rows however many it has.

import { h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { button, empty, input } from "./parts.js";

/**
 * Returns a view of rows. A column has a `title` and a `cell(row)`. With `by(row)` it sorts, and
 * with `number` it stands right and starts with the largest. `name(row)` is unique, and is searched.
 */
export function table({ label, columns, name = (row) => row.name, sort, pageRows = 12, none }) {
  const state = { column: columns.find((each) => each.title === sort), flipped: false };
  let [search, page] = ["", 0];

  const descends = () => Boolean(state.column.number) !== state.flipped;

  function sorted(rows) {
    if (!state.column) return rows;
    const [by, sign] = [state.column.by, descends() ? -1 : 1];
    const pairs = rows.map((row) => [by(row) ?? -1, row]);
    pairs.sort(([a, first], [b, second]) => {
      if (a === b) return name(first) < name(second) ? -1 : 1;
      return a < b ? -sign : sign;
    });
    return pairs.map(([, row]) => row);
  }

  function header(column) {
    const active = column === state.column;
    const order = active ? (descends() ? "descending" : "ascending") : null;
    const onclick = () => {
      Object.assign(state, { column, flipped: active && !state.flipped });
      page = 0;
    };
    return h(
      "th",
      { scope: "col", "aria-sort": order, "data-number": column.number },
      column.by ? h("button", { type: "button", onclick }, column.title) : column.title,
    );
  }

  function searchBox() {
    const onValue = (text) => ([search, page] = [text, 0]);
    const props = { type: "search", placeholder: "Search", "aria-label": `Search ${label}` };
    return input(search, onValue, props);
  }

  function pager(total) {
    const [first, pages] = [page * pageRows, Math.ceil(total / pageRows) || 1];
    const range = `${count(first + 1)}–${count(Math.min(first + pageRows, total))}`;
    const turn = (step) => () => (page = (page + step + pages) % pages);
    return h(
      "div.tools",
      total > 0 && h("span.note", `${range} of ${count(total)}`),
      button("‹", { onclick: turn(-1), "aria-label": `Previous ${label}` }),
      button("›", { onclick: turn(1), "aria-label": `Next ${label}` }),
    );
  }

  return (rows) => {
    if (!rows.length) return empty(none);
    const wanted = search.trim().toLowerCase();
    const found = sorted(rows.filter((row) => name(row).toLowerCase().includes(wanted)));
    page = Math.max(Math.min(page, Math.ceil(found.length / pageRows) - 1), 0);
    const cells = (row) =>
      columns.map((column) => h("td", { "data-number": column.number }, column.cell(row)));
    const shown = found.slice(page * pageRows, (page + 1) * pageRows);
    return [
      (rows.length > pageRows || wanted !== "") && h("div.pager", searchBox(), pager(found.length)),
      h(
        "div.scrolls",
        h(
          "table",
          { "aria-label": label },
          h("thead", h("tr", columns.map(header))),
          h(
            "tbody",
            shown.map((row) => h("tr", { key: name(row) }, cells(row))),
          ),
        ),
      ),
      !found.length && empty("Nothing matches the search."),
    ];
  };
}

/** A column of figures. */
export const figures = (title, by, format = count) => ({
  title,
  by,
  number: true,
  cell: (row) => format(by(row)),
});
