// Whether a device is on and whose that is, with the buttons that take it to its safe state and stop it.

import { outputInWords } from "../alarms.js";
import { DEADLINE_MS, Failure, call, commandId } from "../api.js";
import { refresh, useFacility } from "../facility.js";
import { Form } from "../forms.js";
import { html } from "../html.js";
import { sendStop } from "../stop.js";
import { clock, duration } from "../text.js";
import { circumstancesOf, mayAct } from "../view.js";
import { Card } from "../widgets.js";
import { inBriefSession } from "./session.js";

/** @param {string} device_id */
function makeSafe(device_id) {
  const params = { device_id, command_id: commandId(), deadline_ms: DEADLINE_MS };
  return inBriefSession(device_id, (session_id) => call("x-fabric.devices.safe", { ...params, session_id }, { lane: "urgent" }));
}

/** @param {Promise<Receipt>} order */
async function succeed(order) {
  const { error } = await order.finally(refresh);
  if (error) throw new Failure(error);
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
  const { device_id, safety: { estop, safe_state } } = device;
  const view = useFacility();
  if (!estop.native && !safe_state.achieved_by?.length) return null;
  const { output, last_cut: cut } = status ?? {};
  const isInDoubt = !status || status.unreachable || (status.estop.engaged && !status.estop.confirmed);
  const countdown = output && countdownOf(output, device);
  const fate = cut?.unconfirmed ? "was ordered off, which is NOT confirmed," : "was cut";
  const about = circumstancesOf(view, device_id);
  return html`
    <${Card} title="Output">
      <p><strong>${output ? outputInWords(output) : isInDoubt ? "Not known." : "Off."}</strong></p>
      ${countdown && html`<p class="aside">${countdown}</p>`}
      ${cut && html`<p class="aside">The output of ${cut.principal} ${fate} at ${clock(cut.at)}: ${cut.cause}</p>`}
      <div class="acts">
        ${mayAct(view, device_id) && html`
          <${Form} label="Safe state" about=${about} onSend=${() => succeed(makeSafe(device_id))}>
            <button title="${safe_state.description} It can be used again at once.">Go to safe state</button>
          <//>`}
        <${Form} label="Stop" about=${about} onSend=${() => succeed(sendStop({ device_id }))}>
          <button class="danger" title="${safe_state.description} It takes no command until it is reset.">Stop this device</button>
        <//>
      </div>
    <//>`;
}
