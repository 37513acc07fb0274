import { facilityTime, me } from "../account.js";
import { call } from "../api.js";
import { Choices, Form, Reason } from "../forms.js";
import { html } from "../html.js";
import { actionOf, duration, pathOf, words } from "../text.js";
import { DeviceName, Facts, ModeTag, Time } from "../widgets.js";
import { ExactInput } from "./input.js";

const CHOICES = [
  { value: "approve", label: "Approve", style: "primary" },
  { value: "deny", label: "Deny" },
];

/** @type {Record<string, string>} */
const STATES = { approved: "Approved", denied: "Denied", pending: "Approved, and waiting for a second operator" };

/** @param {{approval: Approval, onDone: import("./page.js").OnDone}} props */
export function ApprovalItem({ approval, onDone }) {
  const { approval_id } = approval;
  const [title, given] = [`${actionOf(approval.capability_id)} on ${pathOf(approval.device_id)}`, approval.approved_by.map((it) => it.by)];
  const obstacle =
    approval.principal === me().id ? "Nobody approves their own request." : given.includes(me().id) && "You have approved it. A second operator must too.";

  /** @param {import("../forms.js").Entries} entries */
  async function decide({ choice, reason }) {
    const { state } = await call("x-fabric.approvals.decide", { approval_id, approve: choice === "approve", reason: reason || null });
    await onDone(`${STATES[state]}: ${approval.summary}`);
  }

  return html`
    <article aria-label=${title}>
      <div>
        <h3>${title}</h3>
        <p>${approval.summary}</p>
        <${Facts} facts=${[
          ["Asked by", html`${approval.principal} at <${Time} at=${approval.requested_at} />`],
          ["Device", html`<${DeviceName} id=${approval.device_id} /> <${ModeTag} mode=${approval.mode} /> <span class="tag">risk ${approval.risk_class}</span>`],
          ["Capability", html`<code>${approval.capability_id}</code> ${approval.resource && html`on <code>${approval.resource}</code>`}`],
          ["Input", html`<${ExactInput} deviceId=${approval.device_id} capabilityId=${approval.capability_id} resource=${approval.resource} input=${approval.input} />`],
          ["Hazards", approval.hazards.map(words).join(", ")],
          ["Approvals", approval.approvers > 1 && `${given.length} of ${approval.approvers} ${given.join(", ")}`],
          ["Lapses in", duration(Date.parse(approval.expires_at) - facilityTime())],
        ]} />
      </div>
      ${me().isOperator && html`
        <${Form} label="Decide" onSend=${decide}>
          <p class="aside">${obstacle || (approval.resource && "An approval allows exactly this input, once.")}</p>
          <${Reason} />
          <${Choices} choices=${obstacle ? CHOICES.slice(1) : CHOICES} />
        <//>`}
    </article>`;
}
