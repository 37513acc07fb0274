import { html } from "../html.js";
import { receiptLink } from "../route.js";
import { useState } from "../vendor/hooks.js";
import { DeviceName, Status, Table, Time, withCode } from "../widgets.js";

/** Of the steps that completed, and of those still to come. */
const NEARBY_STEPS = 4;

/** @param {{plan: Plan}} props */
export function Steps({ plan: { steps = [], ended_at } }) {
  const [isWhole, setWhole] = useState(false);
  const inState = (/** @type {string} */ state) => steps.filter((step) => step.state === state);
  const distant = new Set([...inState("completed").slice(0, -NEARBY_STEPS), ...inState("pending").slice(NEARBY_STEPS)]);
  const shown = steps.filter((step) => isWhole || !distant.has(step));
  const rows = shown.map(({ name, undo, state, device_id, error, started_at, command_id, receipt_id }) => {
    const title = `${undo ? "Undo " : ""}${name}`;
    const cells = [
      html`<div>
        ${command_id && receipt_id ? html`<a href=${receiptLink({ command_id, receipt_id })}>${title}</a>` : title}
        ${error && html`<p class="aside">${withCode(error.message)}</p>`}
      </div>`,
      device_id && html`<${DeviceName} id=${device_id} />`,
      started_at && html`<${Time} at=${started_at} />`,
      state === "pending" ? html`<span class="aside">${ended_at ? "Not run" : "Pending"}</span>` : html`<${Status} status=${state} />`,
    ];
    return { cells };
  });
  return html`
    <${Table} columns=${["Step", "Device", "Began", "State"]} rows=${rows} empty="" />
    ${distant.size > 0 && html`
      <div class="buttons"><button class="small" onClick=${() => setWhole(!isWhole)}>${isWhole ? "Show fewer" : `Show ${distant.size} more`}</button></div>`}`;
}
