// What a receipt says, in a line.

import { actionOf, listed, pathOf, quantity } from "../text.js";
import { bindingOf, inLine, unitsIn } from "./values.js";

/** @typedef {{title?: string, subject?: string}} Gist */

export const ALARM_CLASS = "x-cap.labfabric.alarm.v1";

/** The facility's own acts record many ids and digests. These members say what a person looks for. */
const TELLING = ["id", "name", "role", "principal", "operator", "step", "method", "summary"];

/** @type {(input: {grant: Grant}) => Gist} */
const ofGrant = ({ grant: { id, effect, principal, ops, device } }) => ({
  subject: `${id}: ${effect.replace("_", " ")} for ${principal} to ${ops.join(", ")} on ${device}`,
});

/** @type {(input: {holder?: string, device_ids?: string[], plan?: {name: string} | null}) => Gist} */
const ofLease = ({ holder, device_ids, plan }) => ({
  subject: [holder && `of ${holder}`, plan && `for the plan ${plan.name}`, device_ids && `on ${listed(device_ids.map(pathOf))}`].filter(Boolean).join(" "),
});

/** By the last word of the receipt's class. @type {Record<string, (input: any) => Gist>} */
const GISTS = {
  token_created: ({ token }) => ({ subject: `for ${token.principal.id}, as ${token.principal.kind}` }),
  token_revoked: ({ principal }) => ({ subject: `of ${principal}` }),
  grant_added: ofGrant,
  grant_removed: ofGrant,
  lease_acquired: ofLease,
  lease_released: ofLease,
  lease_broken: ofLease,
  approval_requested: ({ summary }) => ({ subject: summary }),
  approval_decided: ({ approve, summary, scope }) => ({ title: approve ? "Approved" : "Denied", subject: `for ${scope.principal}: ${summary}` }),
  safety_permit: ({ scope }) => ({ subject: `for ${actionOf(scope.capability_id).toLowerCase()} on ${pathOf(scope.device_id)}` }),
  composition_run: ({ plan }) => ({ title: "Plan ended", subject: plan.name }),
  plan_submitted: ({ name, revision }) => ({ subject: `${name}, revision ${revision}` }),
  plan_waiting: ({ name, step }) => ({ subject: `${name}, at the step ${step}` }),
  plan_decided: ({ decision, step, undo }) => ({ subject: `${decision}, about ${undo ? "the undo of " : ""}the step ${step}` }),
  alarm: ({ event, alarm }) => ({ title: `Alarm ${event}`, subject: event === "raised" ? `${alarm.id}: ${alarm.message}` : alarm.id }),
};

/** An instrument's own input may have fields of any name, so only these receipts are read by name. */
export const isFacilitys = (/** @type {Receipt} */ { capability_id, resource_ids }) =>
  /^(x-cap\.labfabric|cap\.internal)\./.test(capability_id) && !resource_ids?.length;

/** @type {(receipt: Receipt) => Gist} */
function ofFacility({ capability_id, status, "x-vendor": { fabric } }) {
  const [name, input] = [capability_id.split(".").at(-2) ?? "", fabric.input ?? {}];
  if (Object.hasOwn(GISTS, name) && status !== "rejected") return GISTS[name](input);
  const telling = TELLING.filter((member) => typeof input[member] === "string").map((member) => `${member} ${input[member]}`);
  const device = typeof input.device_id === "string" ? [`on ${pathOf(input.device_id)}`] : [];
  return { subject: [...telling, ...device].join(", ") };
}

/**
 * Receipts of the first release state no units, so those of `device` stand in.
 * @type {(receipt: Receipt, device?: Manifest) => {title: string, subject: string, reason?: string}}
 */
export function gistOf(receipt, device) {
  const { fabric, reconciles } = receipt["x-vendor"];
  const action = actionOf(receipt.capability_id);
  if (isFacilitys(receipt)) {
    const { title = action, subject = "" } = ofFacility(receipt);
    return { title, subject, reason: fabric.input?.reason ? quantity(fabric.input.reason) : undefined };
  }
  const units = fabric.units?.input ?? unitsIn(bindingOf(device, receipt.capability_id, receipt.resource_ids?.[0])?.input_schema);
  return { title: reconciles ? `Outcome of an earlier ${action.toLowerCase()}` : action, subject: inLine(fabric.input, units) };
}

/**
 * @typedef {object} Intervention What somebody other than the sender did to a command.
 * @property {"Approved" | "Cancelled" | "Told to stop" | "Resolved"} verb
 * @property {string} by
 * @property {string} at
 * @property {string} [reason]
 * @property {string} [receiptId] Of the decision, which has an approval's reason.
 */

/** @type {(receipt: Receipt) => Intervention[]} */
export function interventionsIn({ approvals = [], status, cancellation, ended_at = "", "x-vendor": { resolution } }) {
  /** @type {Intervention[]} */
  const all = approvals.map((it) => ({ verb: "Approved", by: it.principal, at: it.approved_at, receiptId: it.evidence_ref }));
  const stopped = status === "cancelled" ? "Cancelled" : "Told to stop";
  if (cancellation) all.push({ verb: stopped, by: cancellation.requested_by, at: cancellation.requested_at, reason: cancellation.reason });
  if (resolution) all.push({ verb: "Resolved", by: resolution.by, at: ended_at, reason: resolution.reason });
  return all;
}
