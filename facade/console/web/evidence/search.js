// From the conditions in the address to pages of receipts.

import { me } from "../account.js";
import { call, failure } from "../api.js";
import { quantity } from "../text.js";

/** A page may be empty before the end. After this many, a person decides whether to go on. */
const MAX_PAGES = 20;
const MAX_DECISIONS = 200;

/** `b1/psu` or a whole id. */
export const deviceIdOf = (/** @type {string} */ name) => (name.includes("://") ? name : `mhs://${me().facility}/${name}`);

/** @param {string} text A date and time in the browser's zone. */
function instant(text) {
  if (Number.isNaN(Date.parse(text))) throw failure(`${quantity(text)} is not a time`);
  return new Date(text).toISOString();
}

/** @param {string} text */
export function labelOf(text) {
  const at = text.indexOf("=");
  if (at < 1) throw failure(`${quantity(text)} is not a label`, "Write it as key=value, such as run=42.");
  return { [text.slice(0, at)]: text.slice(at + 1) };
}

/** @param {URLSearchParams} query */
export function conditionsOf(query) {
  /** @type {(name: string, convert?: (text: string) => unknown) => unknown} */
  const given = (name, convert = (text) => text) => {
    const text = query.get(name)?.trim();
    return text ? convert(text) : null;
  };
  return {
    device_id: given("device", deviceIdOf),
    principal: given("principal"),
    statuses: given("status", (status) => [status]),
    labels: given("label", labelOf),
    command_id: given("command"),
    capability_id: given("capability"),
    since: given("since", instant),
    until: given("until", instant),
  };
}

/**
 * Up to `count` receipts. What the search could see is told by its first page.
 * @type {(conditions: Fields, count: number, cursor?: number | null) => Promise<Found>}
 */
export async function search(conditions, count, cursor = null) {
  /** @type {Found} */
  let found = await call("x-fabric.evidence.search", { ...conditions, cursor, limit: count });
  for (let pages = 1; found.cursor && found.receipts.length < count && pages < MAX_PAGES; pages += 1) {
    /** @type {Found} */
    const next = await call("x-fabric.evidence.search", { ...conditions, cursor: found.cursor, limit: count - found.receipts.length });
    found = { ...found, cursor: next.cursor, receipts: [...found.receipts, ...next.receipts] };
  }
  return found;
}

/** Operators' approvals and denials, newest first. @param {Fields} conditions */
export const decisions = async (conditions) =>
  (await search({ ...conditions, capability_id: "x-cap.labfabric.approval_decided.v1" }, MAX_DECISIONS)).receipts;
