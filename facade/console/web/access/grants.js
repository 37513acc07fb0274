import { me } from "../account.js";
import { Confirm, Field, Form, Reason } from "../forms.js";
import { html } from "../html.js";
import { counted, words } from "../text.js";
import { useState } from "../vendor/hooks.js";
import { Badge, Card, Notice, Problem, Table } from "../widgets.js";
import { useList } from "./list.js";

const OPS = ["read", "read, write", "read, write, invoke", "write", "invoke", "write, invoke"];
const EFFECTS = [["allow", "Allow"], ["require_approval", "Require approval"], ["require_approval 2", "Require two approvals"], ["deny", "Deny"]];
/** @type {Record<string, import("../widgets.js").Tone>} */
const TONES = { allow: "good", require_approval: "note", deny: "unknown" };

export function Grants() {
  const { entries, error, change } = useList("grants");
  const [added, setAdded] = useState(/** @type {{grant: Grant, devices_matched: number} | null} */ (null));

  /** @type {(entries: import("../forms.js").Entries, form: HTMLFormElement) => Promise<void>} */
  async function add({ id, principal, device, capability, ops, effect: chosen, reason }, form) {
    const [effect, approvers] = chosen.split(" ");
    const rule = { id, principal, device, capability, ops: ops.split(", "), effect };
    setAdded(null);
    setAdded(await change("add", { ...rule, approvers: approvers ? Number(approvers) : null, reason: reason || null }));
    form.reset();
  }

  const rows = entries?.map((/** @type {Grant} */ { id, principal, device, capability, ops, effect, approvers = 1 }) => ({
    key: id,
    cells: [
      id,
      ...[principal, device, capability].map((pattern) => html`<code>${pattern}</code>`),
      ops.join(", "),
      html`<${Badge} tone=${TONES[effect]}>${approvers > 1 ? `Require ${approvers} approvals` : words(effect)}<//>`,
      me().isOperator && html`<${Confirm} verb="Remove" subject="the grant ${id}"
        warning=${effect === "allow" ? "Sessions lose this right at once. Running work goes on." : "What this grant holds back may then be allowed by another."}
        onConfirm=${(/** @type {string | null} */ reason) => change("remove", { id, reason })} />`,
    ],
  }));
  return html`
    <${Card} title="Grants" aside=${html`<span class="aside">Of the grants that match a call, the strictest decides.</span>`}>
      <${Problem} error=${error} />
      <${Table} columns=${["Id", "Principal", "Device", "Capability", "May", "Effect", ""]} rows=${rows} empty="No grant names you." />
      ${me().isOperator && html`
        <details class="action">
          <summary>Add a grant</summary>
          <${Form} label="Add a grant" onSend=${add}>
            <div class="fields">
              <${Field} name="id" label="Id" required />
              <${Field} name="principal" label="Principal" required hint="* stands for any text" />
              <${Field} name="device" label="Device" required hint="Such as b1/psu or b1/*" />
              <${Field} name="capability" label="Capability" required defaultValue="*" />
              <${Field} name="ops" label="May" options=${OPS.map((ops) => [ops, ops])} />
              <${Field} name="effect" label="Effect" options=${EFFECTS} />
              <${Reason} />
            </div>
            <div class="buttons"><button class="primary">Add grant</button></div>
            ${added && html`<${Notice} tone=${added.devices_matched ? "good" : "warn"}>
              The grant ${added.grant.id} matches ${counted(added.devices_matched, "device")}.
            <//>`}
          <//>
        </details>`}
    <//>`;
}
