import { html } from "../html.js";
import { receiptLink } from "../route.js";
import { actionOf, inBrief, pathOf } from "../text.js";
import { DeviceName, Status, Table, Time } from "../widgets.js";

const BRIEF_CHARS = 120;
/** The cluster's own acts record many ids and digests. These members say what a person looks for. */
const TELLING = ["approve", "decision", "summary", "id", "name", "role", "principal", "method", "reason"];

/** @type {(device: Manifest | undefined, capabilityId: string, resource?: string | null) => Binding | undefined} */
export const bindingOf = (device, capabilityId, resource) =>
  device?.capabilities.find((it) => it.capability_id === capabilityId && it.resource === (resource ?? it.resource));

const abridged = (/** @type {string} */ text) => (text.length > BRIEF_CHARS ? `${text.slice(0, BRIEF_CHARS)}…` : text);

/** @param {{receipts?: Receipt[], device?: Manifest}} props With `device`, they are all its own. */
export function Receipts({ receipts, device }) {
  const rows = receipts?.map((receipt) => {
    const { input, labels = {} } = receipt["x-vendor"]?.fabric ?? {};
    const schema = bindingOf(device, receipt.capability_id, receipt.resource_ids?.[0])?.input_schema;
    const isOwnAct = pathOf(receipt.device_id) === "control";
    const gist = isOwnAct ? Object.fromEntries(TELLING.map((name) => [name, input?.[name] ?? null])) : input;
    const cells = [
      html`<a class="name" href=${receiptLink(receipt)}>#${receipt.evidence?.seq}</a>`,
      html`<${Time} at=${receipt.accepted_at} />`,
      html`<${Status} status=${receipt.status} />`,
      ...(device ? [] : [html`<${DeviceName} id=${receipt.device_id} />`]),
      html`
        <p>${actionOf(receipt.capability_id)} <span class="aside">${abridged(inBrief(gist, schema))}</span></p>
        ${receipt.error && html`<p class="aside">${abridged(receipt.error.message)}</p>`}
        ${Object.entries(labels).map(([key, value]) => html`<span class="tag label">${key}=${value}</span>`)}`,
      receipt.principal?.id,
    ];
    return { key: receipt.receipt_id, cells };
  });
  const columns = ["Receipt", "Time", "Status", ...(device ? [] : ["Device"]), "What", "Who"];
  return html`<${Table} columns=${columns} rows=${rows} empty="No receipt was found." />`;
}
