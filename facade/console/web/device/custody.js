// Arming and lockouts: whether a device takes commands at all.

import { me } from "../account.js";
import { call } from "../api.js";
import { nextStatusOf, refresh } from "../facility.js";
import { Confirm } from "../forms.js";
import { html } from "../html.js";
import { announce } from "../notices.js";
import { listed, pathOf, tagged } from "../text.js";
import { Badge, Card } from "../widgets.js";

const DAY_MS = 86_400_000;

/** @type {(device_id: string, what: string, change: Promise<Api.CustodyChanged>) => Promise<void>} */
async function carryOut(device_id, what, change) {
  const { pending } = await change.finally(refresh);
  if (!pending.length) return;
  const withdraw = announce("bad", html`<strong>${what} has NOT taken effect.</strong> It will when ${listed(pending)} is back.`);
  // From then on, the device's own status says how things are.
  nextStatusOf(device_id, DAY_MS).then((status) => status && withdraw());
}

/** @param {{device: Manifest, status?: Safety}} props */
export function Custody({ device: { device_id }, status }) {
  const [path, lockouts] = [pathOf(device_id), status?.lockouts ?? []];
  /** @type {(verb: string, subject: string, warning: string, change: (reason: string) => Promise<Api.CustodyChanged>) => unknown} */
  const offer = (verb, subject, warning, change) => me().isOperator && html`
    <${Confirm} key=${verb} verb=${verb} subject=${subject} warning=${warning} needsReason keep="Leave it"
      onConfirm=${(/** @type {string} */ reason) => carryOut(device_id, `“${verb} ${subject}”`, change(reason))} />`;
  const arm = (/** @type {boolean} */ armed) => (/** @type {string} */ reason) => call("x-fabric.devices.arm", { device_id, armed, reason });
  /** @type {(locked: boolean, operator?: string) => (reason: string) => Promise<Api.CustodyChanged>} */
  const lock = (locked, operator) => (reason) => call("x-fabric.devices.lockout", { device_id, locked, reason, operator });

  const arming = !status
    ? html`<${Badge} tone="unknown">Not known<//>`
    : html`<${Badge} tone=${status.armed ? "good" : "warn"}>${status.armed ? "Armed" : "Not armed"}<//> ${status.arming?.armed === status.armed && tagged(status.arming)}`;
  const lockWarning = "It goes to its safe state, and refuses commands until you lift your lock. This is software, and no padlock.";
  return html`
    <${Card} title="Arming and lockout">
      <ul class="rows">
        <li>
          <div>${arming}</div>
          ${status?.armed === false
            ? !lockouts.length && offer("Arm", path, "It will take commands from everybody who has a grant.", arm(true))
            : offer("Disarm", path, "It goes to its safe state, and refuses commands until it is armed.", arm(false))}
        </li>
        ${lockouts.map((lockout) => html`
          <li key=${lockout.by}>
            <div><${Badge} tone="warn">Locked out<//> ${tagged(lockout)}</div>
            ${offer("Lift", `the lock of ${lockout.by}`, lockout.by === me().id ? "Lift it only when your work is done." : `Check first that ${lockout.by} is clear of it.`, lock(false, lockout.by))}
          </li>`)}
        ${!lockouts.some((it) => it.by === me().id) && html`
          <li>
            <div class="aside">${!status ? "Its lockouts are not known." : lockouts.length ? "You have no lock on it." : "Nobody has locked it out."}</div>
            ${offer("Lock out", path, lockWarning, lock(true))}
          </li>`}
      </ul>
    <//>`;
}
