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

/** @param {{device: Manifest, status?: Safety}} props */
export function Output({ device, status }) {
  const { estop, safe_state } = device.safety;
  if (!estop.native && !safe_state.achieved_by?.length) return null;
  const [output, cut] = [status?.output, status?.last_cut];
  const isInDoubt = !status || (status.estop.engaged && !status.estop.confirmed);
  const unless = output?.state === "owned" ? " unless its owner renews it" : "";
  return html`
    <${Card} title="Output">
      <${Form} label="Safe state" onSend=${() => makeSafe(device)}>
        <p><strong>${output ? outputInWords(output) : isInDoubt ? "Not known." : "Off."}</strong></p>
        ${output?.remaining_ms !== undefined && html`<p class="aside">It goes off in ${duration(output.remaining_ms)}${unless}.</p>`}
        ${cut && html`<p class="aside">The output of ${cut.principal} was cut at ${clock(cut.at)}: ${cut.cause}</p>`}
        <div class="buttons"><button title=${safe_state.description}>Go to safe state</button></div>
      <//>
    <//>`;
}
