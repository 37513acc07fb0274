// Which fields are plotted over which time. Both are in the address, so a plot can be shared, and Back undoes a zoom.

import { facilityTime } from "../account.js";
import { failure } from "../api.js";

/** Spans that each plot is reduced to. */
export const POINTS = 720;
const MIN_SPAN_MS = 1000;
const HOUR_MS = 3_600_000;

/** @type {Map<string, number>} The ranges that end now, and move on with the time. */
export const RECENT = new Map([
  ["5 min", HOUR_MS / 12],
  ["1 h", HOUR_MS],
  ["8 h", 8 * HOUR_MS],
  ["24 h", 24 * HOUR_MS],
  ["7 d", 7 * 24 * HOUR_MS],
  ["30 d", 30 * 24 * HOUR_MS],
]);

/**
 * @typedef {{path: string, resource: string, field: string}} Source
 * @typedef {{since: number, until: number}} Times In milliseconds.
 */

export const keyOf = (/** @type {Source} */ { path, resource, field }) => `${path}:${resource}:${field}`;

/** @type {(key: string) => Source} */
export function sourceOf(key) {
  const [path, resource, ...field] = key.split(":");
  return { path, resource, field: field.join(":") };
}

/** Null if the address names two times. @param {URLSearchParams} query */
export function recentIn(query) {
  const last = query.get("last") ?? "";
  return query.has("since") ? null : RECENT.has(last) ? last : "1 h";
}

/** @type {(query: URLSearchParams) => Times} */
export function timesIn(query) {
  const spanMs = RECENT.get(recentIn(query) ?? "");
  if (spanMs) {
    // On a fixed grid, the spans keep their samples from one look to the next.
    const stepMs = Math.ceil(spanMs / POINTS);
    const until = Math.ceil(facilityTime() / stepMs) * stepMs;
    return { since: until - stepMs * POINTS, until };
  }
  const [since, until] = ["since", "until"].map((name) => Date.parse(query.get(name) ?? ""));
  if (!(since < until)) throw failure("the range must end after it begins");
  return { since, until };
}

/** @type {(query: URLSearchParams, changes: Record<string, string[]>) => string} */
export function linkWith(query, changes) {
  const changed = new URLSearchParams(query);
  for (const [name, values] of Object.entries(changes)) {
    changed.delete(name);
    for (const value of values) changed.append(name, value);
  }
  return `${location.hash.split("?")[0]}?${changed}`;
}

/** @type {(query: URLSearchParams, since: number, until: number) => string} */
export const linkBetween = (query, since, until) =>
  linkWith(query, { last: [], since: [new Date(since).toISOString()], until: [new Date(Math.max(until, since + MIN_SPAN_MS)).toISOString()] });
