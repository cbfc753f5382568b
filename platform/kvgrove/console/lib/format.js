// Numbers and names as people read them. A figure that does not exist is a dash, never a zero.

export const NONE = "–";

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const CLOCK = new Intl.DateTimeFormat([], { timeStyle: "medium", hourCycle: "h23" });
const DATE = new Intl.DateTimeFormat("en", { dateStyle: "medium" });

export const count = (value) => (value == null ? NONE : WHOLE.format(value));
export const compact = (value) => ((value ?? 0) < 10_000 ? count(value) : COMPACT.format(value));
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share) => (share == null ? NONE : `${(100 * share).toFixed(1)}%`);
export const times = (ratio) => (ratio == null ? NONE : `${ratio.toFixed(2)}×`);
export const clock = (unixSeconds) => CLOCK.format(unixSeconds * 1000);
export const date = (unixSeconds) => DATE.format(unixSeconds * 1000);
export const sum = (values) => values.reduce((total, each) => total + each, 0);

/** For a CSS length. */
export const fraction = (part, whole) => `${whole ? (100 * part) / whole : 0}%`;

export function milliseconds(ms) {
  if (ms == null) return NONE;
  return ms >= 1000 ? `${(ms / 1000).toFixed(2)}\u00a0s` : `${ms.toFixed(ms < 10 ? 1 : 0)}\u00a0ms`;
}

export function bytes(value) {
  const power = Math.min(Math.floor(Math.log2(value || 1) / 10), 4);
  return `${Number((value / 1024 ** power).toFixed(1))}\u00a0${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  if (seconds < 120) return `${count(seconds)} s`;
  return seconds < 7200 ? `${count(seconds / 60)} min` : `${count(seconds / 3600)} h`;
}

/** "system_changed" becomes "system changed". */
export const words = (name) => name.replaceAll("_", " ");
export const capitalised = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** A field's text as a JSON value. What is no number goes as typed, for the server to name. */
export function typed(text) {
  const bare = text.trim();
  const digits = /^\d{1,3}(,\d{3})+$/.test(bare) ? bare.replaceAll(",", "") : bare;
  return Number.isFinite(Number(digits)) ? Number(digits) : bare;
}
