import { html } from "../html.js";
import { receiptLink } from "../route.js";
import { quantity } from "../text.js";
import { Badge, DeviceName, Status, Table } from "../widgets.js";
import { ALARM_CLASS, gistOf, interventionsIn } from "./gist.js";
import { Dated } from "./values.js";

const BRIEF_CHARS = 140;

const abridged = (/** @type {string} */ text) => (text.length > BRIEF_CHARS ? `${text.slice(0, BRIEF_CHARS)}…` : text);

const isAlarmRaised = (/** @type {Receipt} */ it) => it.capability_id === ALARM_CLASS && it["x-vendor"].fabric.input.event === "raised";

/** @param {{receipt: Receipt, device?: Manifest}} props */
function What({ receipt, device }) {
  const [{ title, subject, reason }, { fabric, resolution }] = [gistOf(receipt, device), receipt["x-vendor"]];
  const remark = resolution
    ? `It ${resolution.applied ? "took effect" : "did not take effect"}: ${quantity(resolution.reason)}`
    : (receipt.error?.message ?? receipt.cancellation?.reason ?? reason);
  return html`
    <p>${title} <span class="aside">${abridged(subject)}</span></p>
    ${remark && html`<p class="aside">${abridged(remark)}</p>`}
    ${Object.entries(fabric.labels ?? {}).map(([key, value]) => html`<span class="tag label">${key}=${value}</span>`)}`;
}

/** An operator's finding is theirs, although its receipt names whoever sent the command. @param {{receipt: Receipt}} props */
function Who({ receipt }) {
  const [sender, { resolution }] = [receipt.principal?.id, receipt["x-vendor"]];
  if (resolution) return html`<p>Resolved by ${resolution.by}</p><p class="aside">Sent by ${sender}</p>`;
  return html`<p>${sender}</p>${interventionsIn(receipt).map(({ verb, by }) => html`<p class="aside">${verb} by ${by}</p>`)}`;
}

/** @param {{receipts?: Receipt[], device?: Manifest, empty?: string}} props With `device`, they are all its own. */
export function Receipts({ receipts, device, empty = "No receipt was found." }) {
  const rows = receipts?.map((receipt) => {
    const settledAt = receipt["x-vendor"].reconciles && receipt.ended_at;
    const cells = [
      html`<a class="name" href=${receiptLink(receipt)}>#${receipt.evidence?.seq}</a>`,
      html`<${Dated} at=${settledAt || receipt.accepted_at} />`,
      isAlarmRaised(receipt) ? html`<${Badge} tone="warn">Raised<//>` : html`<${Status} status=${receipt.status} />`,
      ...(device ? [] : [html`<${DeviceName} id=${receipt.device_id} />`]),
      html`<div><${What} receipt=${receipt} device=${device} /></div>`,
      html`<div><${Who} receipt=${receipt} /></div>`,
    ];
    return { key: receipt.receipt_id, cells };
  });
  const columns = ["Receipt", "Time", "Status", ...(device ? [] : ["Device"]), "What", "Who"];
  return html`<div class="receipts"><${Table} columns=${columns} rows=${rows} empty=${empty} /></div>`;
}
