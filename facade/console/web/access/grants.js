import { me } from "../account.js";
import { Confirm, Field, Form, Reason } from "../forms.js";
import { Freshness } from "../freshness.js";
import { html } from "../html.js";
import { clock, counted, words } from "../text.js";
import { useState } from "../vendor/hooks.js";
import { Badge, Card, Notice, Problem, Table, withCode } from "../widgets.js";
import { tellOfPending, useList } from "./list.js";

const OPS = ["read", "read, write", "read, write, invoke", "write", "invoke", "write, invoke"];
const EFFECTS = [["allow", "Allow"], ["require_approval", "Require approval"], ["require_approval 2", "Require two approvals"], ["deny", "Deny"]];
/** @type {Record<string, import("../widgets.js").Tone>} */
const TONES = { allow: "good", require_approval: "note", deny: "unknown" };

/** @param {Api.AddedGrant & {at: number}} props */
function Added({ grant, devices_matched, warnings = [], at }) {
  if (!warnings.length) return html`<${Notice} tone="good">The grant ${grant.id} was added at ${clock(at)}, and matches ${counted(devices_matched, "device")}.<//>`;
  return html`
    <${Notice} tone="warn">
      <p><strong>The grant ${grant.id} was added at ${clock(at)}, but had no effect.</strong></p>
      ${warnings.map((warning) => html`<p>${withCode(warning)}</p>`)}
    <//>`;
}

export function Grants() {
  const { entries, asked, change } = useList("grants");
  const [added, setAdded] = useState(/** @type {(Api.AddedGrant & {at: number}) | null} */ (null));

  /** @type {(entries: import("../forms.js").Entries, form: HTMLFormElement) => Promise<void>} */
  async function add({ id, principal, device, capability, ops, effect: chosen, reason }, form) {
    const [effect, approvers] = chosen.split(" ");
    const rule = { id, principal, device, capability, ops: ops.split(", "), effect };
    setAdded(null);
    /** @type {Api.AddedGrant} */
    const answer = await change("add", { ...rule, approvers: approvers ? Number(approvers) : null, reason: reason || null });
    setAdded({ ...answer, at: Date.now() });
    tellOfPending(`the grant ${id} was added`, answer.pending);
    form.reset();
  }

  /** @type {(id: string, reason: string | null) => Promise<void>} */
  async function remove(id, reason) {
    tellOfPending(`the grant ${id} was removed`, (await change("remove", { id, reason })).pending);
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
        onConfirm=${(/** @type {string | null} */ reason) => remove(id, reason)} />`,
    ],
  }));
  return html`
    <${Card} title="Grants" aside=${html`<span class="aside"><${Freshness} of=${asked} /> Of the grants that match a call, the strictest decides.</span>`}>
      <${Problem} error=${asked.error} />
      <${Table} columns=${["Id", "Principal", "Device", "Capability", "May", "Effect", ""]} rows=${rows} empty="No grant names you." />
      ${me().isOperator && html`
        <details class="action" onInput=${() => setAdded(null)}>
          <summary>Add a grant</summary>
          <${Form} label="Add a grant" onSend=${add}>
            <div class="fields">
              <${Field} name="id" label="Id" required />
              <${Field} name="principal" label="Principal" required hint="Such as human:night, or agent:*" />
              <${Field} name="device" label="Device" required hint="Such as b1/psu or b1/*" />
              <${Field} name="capability" label="Capability" required defaultValue="*" />
              <${Field} name="ops" label="May" options=${OPS.map((ops) => [ops, ops])} />
              <${Field} name="effect" label="Effect" options=${EFFECTS} />
              <${Reason} />
            </div>
            <div class="buttons"><button class="primary">Add grant</button></div>
            ${added && entries?.some((it) => it.id === added.grant.id) && html`<${Added} ...${added} />`}
          <//>
        </details>`}
    <//>`;
}
