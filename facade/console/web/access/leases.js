import { me } from "../account.js";
import { refresh } from "../facility.js";
import { Confirm } from "../forms.js";
import { Freshness } from "../freshness.js";
import { html } from "../html.js";
import { announce } from "../notices.js";
import { planLink } from "../route.js";
import { listed, pathOf } from "../text.js";
import { Card, Problem, Table, Time } from "../widgets.js";
import { tellOfPending, useList } from "./list.js";

const SWITCHES_OFF = "Its running work is cancelled, and what it has on goes off, unless the device is set to hold.";

/** @type {(lease: Lease) => {subject: string, warning: string}} */
const consequences = ({ principal, plan }) =>
  plan
    ? { subject: `the lease of the plan ${plan.name}`, warning: `The plan ${plan.name} ends at once, with no undo and no finally steps. ${SWITCHES_OFF}` }
    : { subject: `the lease of ${principal}`, warning: SWITCHES_OFF };

export function Leases() {
  const { entries, asked, change } = useList("leases");

  /** @type {(lease: string, reason: string) => Promise<void>} */
  async function breakLease(lease, reason) {
    /** @type {Api.ReleasedLease} */
    const { plan, pending } = await change("break", { lease, reason });
    if (plan) announce("note", html`You broke the lease, which ended the plan <a href=${planLink(plan.plan_id)}>${plan.name}</a>.`);
    tellOfPending("the lease was broken", pending);
    await refresh();
  }

  const rows = entries?.map((/** @type {Lease} */ held) => {
    const { lease, principal, plan, device_ids, expires_at } = held;
    const cells = [
      plan ? html`<div><p>The plan <a href=${planLink(plan.plan_id)}>${plan.name}</a></p><p class="aside">Run by ${principal}</p></div>` : principal,
      listed(device_ids.map(pathOf), 20),
      plan ? "The plan ends" : html`<${Time} at=${expires_at} />`,
      me().isOperator && html`<${Confirm} verb="Break" needsReason ...${consequences(held)} onConfirm=${(/** @type {string} */ reason) => breakLease(lease, reason)} />`,
    ];
    return { key: lease, cells };
  });
  return html`
    <${Card} title="Leases" aside=${html`<${Freshness} of=${asked} />`}>
      <${Problem} error=${asked.error} />
      <${Table} columns=${["Holder", "Devices", "Until", ""]} rows=${rows} empty=${me().isOperator ? "No device is leased." : "None of your devices is leased."} />
    <//>`;
}
