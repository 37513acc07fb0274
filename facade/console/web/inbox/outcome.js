import { me } from "../account.js";
import { DEADLINE_MS, call, failure } from "../api.js";
import { Values } from "../evidence/values.js";
import { refresh } from "../facility.js";
import { Choices, Form, Reason } from "../forms.js";
import { html } from "../html.js";
import { announce } from "../notices.js";
import { receiptLink } from "../route.js";
import { actionOf, pathOf, sentence } from "../text.js";
import { DeviceName, Facts, ModeTag, Time } from "../widgets.js";

const CHOICES = [
  { value: "applied", label: "It took effect" },
  { value: "not", label: "It did not" },
];

/** @type {(title: string, how: string, receipt: Receipt) => Promise<void>} */
async function tellSettled(title, how, { status }) {
  announce("note", `${title} was settled ${how}: it ${status === "completed" ? "took effect" : "did not take effect"}.`);
  await refresh();
}

/** @param {{title: string, device_id: string, command_id: string}} props */
export function SettleByReading({ title, device_id, command_id }) {
  async function reconcile() {
    const receipt = await call("x-fabric.commands.reconcile", { device_id, command_id, deadline_ms: DEADLINE_MS });
    if (receipt.status === "unknown") throw failure("no reading can tell", "An operator must look at the instrument, and say what happened.");
    await tellSettled(title, "by a reading", receipt);
  }
  return html`<${Form} label="Settle by a reading" onSend=${reconcile}><button class="small">Try to settle it by a reading</button><//>`;
}

/** @param {{receipt: Receipt}} props */
export function OutcomeItem({ receipt }) {
  const { device_id, command_id, capability_id, "x-vendor": { fabric } } = receipt;
  const title = `${actionOf(capability_id)} on ${pathOf(device_id)}`;

  /** @param {import("../forms.js").Entries} entries */
  async function resolve({ choice, reason }) {
    const settled = await call("x-fabric.commands.resolve", { device_id, command_id, applied: choice === "applied", reason });
    await tellSettled(title, "by your word", settled);
  }

  return html`
    <article aria-label=${title}>
      <div>
        <h3>${title}</h3>
        <p>${sentence(receipt.error?.message ?? "")}</p>
        <${Facts} facts=${[
          ["Sent by", html`${receipt.principal?.id} at <${Time} at=${receipt.accepted_at} />`],
          ["Device", html`<${DeviceName} id=${device_id} /> <${ModeTag} mode=${receipt.mode} />`],
          ["Input", html`<${Values} values=${fabric.input} units=${fabric.units?.input} />`],
          ["Command", html`<a href=${receiptLink(receipt)}><code>${command_id}</code></a>`],
        ]} />
        ${(me().isOperator || receipt.principal?.id === me().id) && html`<${SettleByReading} title=${title} device_id=${device_id} command_id=${command_id} />`}
      </div>
      ${me().isOperator && html`
        <${Form} label="Resolve" onSend=${resolve}>
          <p class="aside">Look at the instrument first. Your answer goes into the record under your name.</p>
          <${Reason} required />
          <${Choices} choices=${CHOICES} />
        <//>`}
    </article>`;
}
