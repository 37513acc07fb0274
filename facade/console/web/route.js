// The page that the address's fragment names.

import { Store } from "./store.js";
import { pathOf } from "./text.js";

function parse() {
  const [path, query = ""] = location.hash.replace(/^#\/?/, "").split("?");
  const [page, ...rest] = path.split("/");
  return { page: page || "overview", rest: rest.join("/"), query: new URLSearchParams(query), hash: location.hash };
}

export const route = new Store(parse());

export const followAddress = () => route.set(parse());

export const deviceLink = (/** @type {string} */ deviceId) => `#/device/${pathOf(deviceId)}`;

/** @type {(conditions: Record<string, string>) => string} */
export const evidenceLink = (conditions) => `#/evidence?${new URLSearchParams(conditions)}`;

/** A search finds a receipt by its command. */
export const receiptLink = (/** @type {{command_id: string, receipt_id: string}} */ receipt) =>
  `#/receipt/${receipt.command_id}/${receipt.receipt_id}`;

export const planLink = (/** @type {string} */ planId) => `#/plan/${planId}`;

/** @type {(key: string, value: string) => string} */
export const runLink = (key, value) => `#/run?${new URLSearchParams({ label: `${key}=${value}` })}`;

/** Without a `field`, the device's first few are plotted. @type {(deviceId: string, field?: string) => string} */
export const historyLink = (deviceId, field) => `#/history/${pathOf(deviceId)}${field ? `?${new URLSearchParams({ field })}` : ""}`;
