// A tenant's name and colour, which are the same on every page.

import { url } from "../lib/api.js";
import { h } from "../lib/dom.js";

const HUES = [255, 55, 165, 335, 100, 295, 205, 20, 135, 230];
const hues = new Map();

/** The first ten tenants get ten different hues. The server's own owners begin with a slash. */
export function colourOf(name) {
  if (name.startsWith("/")) return "var(--muted)";
  if (!hues.has(name)) {
    const hash = [...name].reduce((sum, char) => (sum * 31 + char.codePointAt(0)) % 9973, 0);
    const taken = new Set(hues.values());
    const free = HUES.filter((hue) => !taken.has(hue));
    hues.set(name, free[0] ?? (hash * 137) % 360);
  }
  return `oklch(var(--tenant-lightness) 0.13 ${hues.get(name)})`;
}

export const swatch = (colour) => h("span.swatch", { style: { "--colour": colour } });

export function tenantLink(name) {
  const label = [swatch(colourOf(name)), h("bdi", name)];
  if (name.startsWith("/")) return h("span.tenant", label);
  return h("a.tenant", { href: url`#/tenants/${name}`, title: name }, label);
}
