// Whether a device is on and whose that is, with the button that takes it to its safe state.

import { outputInWords } from "../alarms.js";
import { DEADLINE_MS, Failure, commandId } from "../api.js";
import { refresh } from "../facility.js";
import { Form } from "../forms.js";
import { html } from "../html.js";
import { clock, duration } from "../text.js";
import { Card } from "../widgets.js";
import { Session } from "./session.js";

/** @param {Manifest} device */
async function makeSafe(device) {
  // The page's session is open already, so this needs no quorum.
  const session = Session.hold(device);
  try {
    const params = { device_id: device.device_id, command_id: commandId(), deadline_ms: DEADLINE_MS };
    /** @type {Receipt} */
    const receipt = await session.call("x-fabric.devices.safe", params, { lane: "urgent" });
    if (receipt.error) throw new Failure(receipt.error);
  } finally {
    session.release();
    await refresh();
  }
}

/** @type {(output: Output, device: Manifest) => string | null} */
function countdownOf({ state, is_plan, remaining_ms }, { watchdog_ms }) {
  if (remaining_ms === undefined) return null;
  const left = duration(remaining_ms);
  if (state !== "owned") return `It goes off in ${left}.`;
  if (!is_plan) return `It goes off in ${left} unless its owner renews it.`;
  // The facility renews a plan's session, so that countdown never runs out.
  return watchdog_ms ? `Its watchdog switches it off in ${left} unless the plan feeds it.` : null;
}

/** @param {{device: Manifest, status?: Safety}} props */
export function Output({ device, status }) {
  const { estop, safe_state } = device.safety;
  if (!estop.native && !safe_state.achieved_by?.length) return null;
  const [output, cut] = [status?.output, status?.last_cut];
  const isInDoubt = !status || status.unreachable || (status.estop.engaged && !status.estop.confirmed);
  const countdown = output && countdownOf(output, device);
  const fate = cut?.unconfirmed ? "was ordered off, which is NOT confirmed," : "was cut";
  return html`
    <${Card} title="Output">
      <${Form} label="Safe state" onSend=${() => makeSafe(device)}>
        <p><strong>${output ? outputInWords(output) : isInDoubt ? "Not known." : "Off."}</strong></p>
        ${countdown && html`<p class="aside">${countdown}</p>`}
        ${cut && html`<p class="aside">The output of ${cut.principal} ${fate} at ${clock(cut.at)}: ${cut.cause}</p>`}
        <div class="buttons"><button title=${safe_state.description}>Go to safe state</button></div>
      <//>
    <//>`;
}
