import { me } from "../account.js";
import { DEADLINE_MS, call, failure } from "../api.js";
import { Choices, Form, Reason } from "../forms.js";
import { html } from "../html.js";
import { receiptLink } from "../route.js";
import { actionOf, capitalised, pathOf } from "../text.js";
import { DeviceName, Facts, ModeTag, Time } from "../widgets.js";
import { ExactInput } from "./input.js";

const CHOICES = [
  { value: "applied", label: "It took effect" },
  { value: "not", label: "It did not" },
];

/** @param {{receipt: Receipt, onDone: import("./page.js").OnDone}} props */
export function OutcomeItem({ receipt, onDone }) {
  const { device_id, command_id, capability_id } = receipt;
  const title = `${actionOf(capability_id)} on ${pathOf(device_id)}`;

  async function reconcile() {
    /** @type {Receipt} */
    const { status } = await call("x-fabric.commands.reconcile", { device_id, command_id, deadline_ms: DEADLINE_MS });
    if (status === "unknown") throw failure("no reading can tell", "An operator must look at the instrument, and say what happened.");
    await onDone(`${title} is settled by a reading: ${status}.`);
  }

  /** @param {import("../forms.js").Entries} entries */
  async function resolve({ choice, reason }) {
    /** @type {Receipt} */
    const { status } = await call("x-fabric.commands.resolve", { device_id, command_id, applied: choice === "applied", reason });
    await onDone(`${title} is settled: ${status}.`);
  }

  return html`
    <article aria-label=${title}>
      <div>
        <h3>${title}</h3>
        <p>${capitalised(receipt.error?.message ?? "")}</p>
        <${Facts} facts=${[
          ["Sent by", html`${receipt.principal?.id} at <${Time} at=${receipt.accepted_at} />`],
          ["Device", html`<${DeviceName} id=${device_id} /> <${ModeTag} mode=${receipt.mode} />`],
          ["Input", html`<${ExactInput} deviceId=${device_id} capabilityId=${capability_id} resource=${receipt.resource_ids?.[0]} input=${receipt["x-vendor"]?.fabric?.input} />`],
          ["Command", html`<a href=${receiptLink(receipt)}><code>${command_id}</code></a>`],
        ]} />
        ${(me().isOperator || receipt.principal?.id === me().id) && html`
          <${Form} label="Settle by a reading" onSend=${reconcile}><button class="small">Try to settle it by a reading</button><//>`}
      </div>
      ${me().isOperator && html`
        <${Form} label="Resolve" onSend=${resolve}>
          <p class="aside">Look at the instrument first. Your answer goes into the record under your name.</p>
          <${Reason} required />
          <${Choices} choices=${CHOICES} />
        <//>`}
    </article>`;
}
