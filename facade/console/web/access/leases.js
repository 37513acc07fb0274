import { me } from "../account.js";
import { Confirm } from "../forms.js";
import { html } from "../html.js";
import { listed, pathOf } from "../text.js";
import { useState } from "../vendor/hooks.js";
import { Card, Notice, Problem, Table, Time } from "../widgets.js";
import { useList } from "./list.js";

export function Leases() {
  const { entries, error, change } = useList("leases");
  const [pending, setPending] = useState(/** @type {string[]} */ ([]));
  const rows = entries?.map((/** @type {Lease} */ { lease, principal, device_ids, expires_at }) => ({
    key: lease,
    cells: [
      principal,
      device_ids.map(pathOf).join(", "),
      html`<${Time} at=${expires_at} />`,
      me().isOperator && html`<${Confirm} verb="Break" subject="the lease of ${principal}" needsReason
        warning="Work under this lease is cancelled to its safe state."
        onConfirm=${async (/** @type {string} */ reason) => setPending((await change("break", { lease, reason })).pending ?? [])} />`,
    ],
  }));
  return html`
    <${Card} title="Leases">
      <${Problem} error=${error} />
      ${pending.length > 0 && html`<${Notice} tone="warn">The lease is broken, but ${listed(pending)} did not confirm: work there may go on.<//>`}
      <${Table} columns=${["Holder", "Devices", "Until", ""]} rows=${rows} empty="No device is leased." />
    <//>`;
}
