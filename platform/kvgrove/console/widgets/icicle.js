// GET /admin/cache/tree as an icicle. A prompt runs from top to bottom, and a block is as wide as
// its tokens and all that continues them.

import { h } from "../lib/dom.js";
import { compact, count, duration, fraction, percent, plural, sum } from "../lib/format.js";
import { colourOf } from "./tenant.js";

const ROWS = 9;
const LEAST_OWNED = 1 / 2; // of the pool. With less, the owners alone fill the width
const NARROWEST = 1 / 400; // of the whole width

const isSnapshot = (node) => node.snapshot_position !== null;

function ownerText(owner, capacity) {
  const states = ["held", "pinned", "leased", "idle"].filter((state) => owner[`${state}_tokens`]);
  const parts = states.map(
    (state) => `${count(owner[`${state}_tokens`])} ${state === "held" ? "in use" : state}`,
  );
  if (owner.snapshots) {
    parts.push(`${count(owner.snapshot_tokens)} in ${plural(owner.snapshots, "snapshot")}`);
  }
  const share = percent(owner.total_tokens / capacity);
  return `${owner.tenant}: ${count(owner.total_tokens)} tokens, ${share} of the pool (${parts.join(", ")})`;
}

function nodeText(owner, node) {
  const below = node.total_tokens - node.tokens;
  const size = `${count(node.tokens)} tokens`;
  const snapshot = `a snapshot after ${count(node.snapshot_position)} tokens, as large as ${size}`;
  return [
    `${owner.tenant}: ${isSnapshot(node) ? snapshot : size}`,
    below && `${count(below)} more continue them`,
    node.holds
      ? `in use by ${plural(node.holds, "request")}`
      : `unused for ${duration(node.idle_seconds)}`,
    node.leases && plural(node.leases, "lease"),
    node.pins && plural(node.pins, "pin"),
  ]
    .filter(Boolean)
    .join(" · ");
}

/** Blocks with a `row`, a `start` and a size in `tokens`. */
function layOut(tree, alone) {
  const owned = sum(tree.owners.map((owner) => owner.total_tokens));
  const zoomed = alone || owned < LEAST_OWNED * tree.capacity_tokens;
  const whole = zoomed ? owned : tree.capacity_tokens;
  const blocks = [];
  let start = 0;
  // By name, so that owners keep their places as their sizes change.
  for (const owner of tree.owners.toSorted((a, b) => (a.tenant < b.tenant ? -1 : 1))) {
    const colour = colourOf(owner.tenant);
    const { tenant, total_tokens: tokens } = owner;
    const text = ownerText(owner, tree.capacity_tokens);
    const top = { row: 0, start, tokens, colour, tenant, state: "owner", label: tenant, text };
    const next = new Map([[top, start]]); // where a block's next child begins
    const placed = [];
    for (const node of owner.nodes) {
      const parent = node.parent === null ? top : placed[node.parent];
      const block = {
        row: parent.row + 1,
        start: next.get(parent),
        tokens: node.total_tokens,
        colour,
      };
      Object.assign(block, {
        isNode: !isSnapshot(node),
        isSnapshot: isSnapshot(node),
        state: node.state,
        label: isSnapshot(node) ? "Snapshot" : compact(node.tokens),
        text: nodeText(owner, node),
      });
      next.set(parent, block.start + block.tokens).set(block, block.start);
      placed.push(block);
    }
    const wide = (block) => block.row < ROWS && block.tokens >= NARROWEST * whole;
    blocks.push(top, ...placed.filter(wide));
    const rest = start + tokens - next.get(top);
    if (rest) {
      const why = owner.complete
        ? "small branches and running requests"
        : "branches that were not listed";
      const text = `${tenant}: ${count(rest)} more tokens, in ${why}`;
      blocks.push({
        row: 1,
        start: next.get(top),
        tokens: rest,
        colour,
        state: "rest",
        label: "…",
        text,
      });
    }
    start += tokens;
  }
  const others = [
    [tree.other_tokens, "others", "Smaller tenants"],
    [tree.free_tokens, "free", "Free"],
  ];
  for (const [tokens, state, label] of zoomed ? [] : others.filter(([tokens]) => tokens)) {
    blocks.push({ row: 0, start, tokens, state, label, text: `${label}: ${count(tokens)} tokens` });
    start += tokens;
  }
  const part = `${count(owned)} tokens, ${percent(owned / tree.capacity_tokens)} of the pool`;
  const whose = alone
    ? "this tenant's"
    : tree.other_tokens
      ? `the ${tree.owners.length} largest tenants'`
      : "all tenants'";
  const scale = zoomed ? `The width is ${whose} ${part}.` : "The width is the whole pool.";
  return { whole, scale, blocks: blocks.sort((a, b) => a.row - b.row || a.start - b.start) };
}

function neighbour(blocks, index, key) {
  const from = blocks[index];
  const within = (inner, outer) =>
    outer.start <= inner.start && inner.start < outer.start + outer.tokens;
  const found = {
    ArrowLeft: () => blocks[index - 1],
    ArrowRight: () => blocks[index + 1],
    ArrowUp: () => blocks.find((each) => each.row === from.row - 1 && within(from, each)),
    ArrowDown: () => blocks.find((each) => each.row === from.row + 1 && within(each, from)),
  }[key];
  return found && blocks.indexOf(found() ?? from);
}

/** Returns a view. `onOwner(name)` hears when an owner's block is chosen. */
export function icicle(onOwner) {
  let [chosen, pointed] = [null, null];
  let drawnTree, layout;
  let rows = 3; // it never shrinks, so that what stands below it keeps still

  return (tree, alone) => {
    if (tree !== drawnTree) [drawnTree, layout] = [tree, layOut(tree, alone)];
    const { whole, scale, blocks } = layout;
    const entry = blocks[chosen] ? chosen : 0; // the one stop for the Tab key

    function onkeydown(event) {
      const index = neighbour(blocks, entry, event.key);
      if (index === undefined) return;
      event.preventDefault();
      pointed = null;
      event.currentTarget.children[index].focus();
    }

    const draw = (block, index) =>
      h(
        "button.block.fill",
        {
          type: "button",
          tabindex: index === entry ? 0 : -1,
          "data-state": block.state,
          "data-kind": block.isSnapshot ? "snapshot" : "tokens",
          "aria-label": block.text,
          onfocus: () => (chosen = index),
          onpointerenter: () => (pointed = index),
          onclick: () => block.tenant && onOwner(block.tenant),
          style: {
            "--colour": block.colour,
            "--row": String(block.row),
            left: fraction(block.start, whole),
            width: fraction(block.tokens, whole),
          },
        },
        h("span", block.label, block.isNode && h("small", " tokens")),
      );
    rows = Math.max(rows, ...blocks.map((block) => block.row + 1));
    const props = {
      role: "group",
      "aria-label": "Blocks of the tree",
      style: { "--rows": String(rows) },
    };
    const hint = `${scale} Point at a block, or use the arrow keys.${alone ? "" : " Choose a tenant to see it alone."}`;
    return [
      h(
        "div.icicle",
        { ...props, onkeydown, onpointerleave: () => (pointed = null) },
        blocks.map(draw),
      ),
      h("p.caption", blocks[pointed ?? chosen]?.text ?? h("span.note", hint)),
    ];
  };
}
