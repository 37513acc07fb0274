import { facilityTime, me } from "../account.js";
import { call } from "../api.js";
import { Choices, Form, Reason } from "../forms.js";
import { html } from "../html.js";
import { actionOf, duration, pathOf } from "../text.js";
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
  const { approval_id, petition } = approval;
  const [title, given] = [`${actionOf(petition.capability_id)} on ${pathOf(petition.device_id)}`, approval.approved_by.map((it) => it.by)];
  const obstacle =
    petition.principal === me().id ? "Nobody approves their own request." : given.includes(me().id) && "You have approved it. A second operator must too.";

  /** @param {import("../forms.js").Entries} entries */
  async function decide({ choice, reason }) {
    const { state } = await call("x-fabric.approvals.decide", { approval_id, approve: choice === "approve", reason: reason || null });
    await onDone(`${STATES[state]}: ${petition.summary}`);
  }

  return html`
    <article aria-label=${title}>
      <div>
        <h3>${title}</h3>
        <p>${petition.summary}</p>
        <${Facts} facts=${[
          ["Asked by", html`${petition.principal} at <${Time} at=${approval.requested_at} />`],
          ["Device", html`<${DeviceName} id=${petition.device_id} /> <${ModeTag} mode=${petition.mode} /> <span class="tag">risk ${petition.risk_class}</span>`],
          ["Capability", html`<code>${petition.capability_id}</code> ${petition.resource && html`on <code>${petition.resource}</code>`}`],
          ["Input", html`<${ExactInput} deviceId=${petition.device_id} capabilityId=${petition.capability_id} resource=${petition.resource} input=${petition.input} />`],
          ["Hazards", petition.hazards.join("; ")],
          ["Approvals", petition.approvers > 1 && `${given.length} of ${petition.approvers} ${given.join(", ")}`],
          ["Lapses in", duration(Date.parse(approval.expires_at) - facilityTime())],
        ]} />
      </div>
      ${me().isOperator && html`
        <${Form} label="Decide" onSend=${decide}>
          <p class="aside">${obstacle || (petition.resource && "An approval allows exactly this input, once.")}</p>
          <${Reason} />
          <${Choices} choices=${obstacle ? CHOICES.slice(1) : CHOICES} />
        <//>`}
    </article>`;
}
