import { call } from "../api.js";
import { refresh } from "../facility.js";
import { Confirm, Form } from "../forms.js";
import { html } from "../html.js";

export const CANCEL_WARNING =
  "Its running step stops and its finally steps run. Nothing is undone. What it has on goes off, unless the device is set to hold.";

/** @param {{plan: Plan, onDone?: () => void}} props Whoever can see a plan may steer it. */
export function Steering({ plan: { plan_id, name, state, paused, ended_at }, onDone }) {
  if (ended_at || state === "ending") return null;

  /** @type {(verb: "pause" | "resume" | "cancel", reason?: string | null) => Promise<void>} */
  async function steer(verb, reason) {
    await call(`x-fabric.plans.${verb}`, { plan_id, reason });
    onDone?.();
    await refresh();
  }

  return html`
    <div class="steering">
      <${Form} label="Pause or resume" about=${state} onSend=${() => steer(paused ? "resume" : "pause")}>
        <button class="small" key=${Boolean(paused)}>${paused ? "Resume" : "Pause"}</button>
      <//>
      <${Confirm} verb="Cancel" subject="the plan ${name}" warning=${CANCEL_WARNING} onConfirm=${(/** @type {string | null} */ reason) => steer("cancel", reason)} />
    </div>`;
}
