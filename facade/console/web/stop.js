// The facility stop: one press, no question, and a banner that follows the devices from then on.

import { NO_ANSWER, callAnyMember, commandId, errorOf } from "./api.js";
import { Banner } from "./banners.js";
import { facility, memberName, refresh, useIsLive } from "./facility.js";
import { html } from "./html.js";
import { receiptLink } from "./route.js";
import { Store } from "./store.js";
import { clock, counted, listed, pathOf, sentence } from "./text.js";

/** Past this, a person is told not to wait for the answer. */
const SLOW_MS = 3000;
const PATIENCE_MS = 60_000;
const URGE = "The stop is not confirmed. Use the physical stops.";

/**
 * @typedef {object} Attempt
 * @property {number} at
 * @property {number} [endedAt] When it was answered, failed or became slow.
 * @property {Receipt} [receipt]
 * @property {WireError} [error]
 * @property {Set<string>} madeSafe The devices that have confirmed it at some time. That says nothing of the present.
 */
const attempt = new Store(/** @type {Attempt | null} */ (null));

/** @typedef {import("./view.js").View} View */
/** @typedef {{tone: import("./widgets.js").Tone, headline: string, detail?: string}} Account */

let presses = 0;

/** How often a stop was pressed in this tab. A reset that is under way gives up at the next. */
export const stopPresses = () => presses;

/** @type {(params: {device_id?: string}) => Promise<Receipt>} */
export function sendStop(params) {
  presses += 1;
  return callAnyMember("mhs.safety.estop", { ...params, command_id: commandId(), reason: "the console's stop button" }, PATIENCE_MS);
}

/** Every press is sent: an earlier one may be stuck. Only the latest is reported. */
export async function stopFacility() {
  const [at, madeSafe] = [Date.now(), new Set()];
  attempt.set({ at, madeSafe });
  const report = (/** @type {Partial<Attempt>} */ news) => {
    if (attempt.value?.madeSafe === madeSafe) attempt.set({ at, madeSafe, endedAt: Date.now(), ...news });
    refresh();
  };
  const slow = setTimeout(() => report({}), SLOW_MS);
  try {
    const receipt = await sendStop({});
    for (const device of stoppedBy(receipt)) if (device.safe_state_achieved) madeSafe.add(device.device_id);
    report({ receipt });
  } catch (thrown) {
    report({ error: errorOf(thrown) });
  }
  clearTimeout(slow);
}

const stoppedBy = (/** @type {Receipt | undefined} */ receipt) => receipt?.["x-vendor"]?.estop?.devices ?? [];
const isSafe = (/** @type {Safety | undefined} */ status) => status?.estop.engaged && status.estop.confirmed && status.output?.state !== "switching_off";

facility.watch((view) => {
  const latest = attempt.value;
  if (!view || !latest || view.askedAt < latest.at) return;
  for (const [id, status] of view.safety) if (isSafe(status)) latest.madeSafe.add(id);
});

/** After this tab's own reset, there is nothing more to follow. */
export const dismissStopReport = () => attempt.set(null);

/** @param {KeyboardEvent} event */
export function stopOnShortcut(event) {
  if (event.altKey && event.shiftKey && event.code === "KeyS" && !event.repeat) {
    event.preventDefault();
    stopFacility();
  }
}

export const StopButton = () => html`
  <button class="stop" aria-keyshortcuts="Alt+Shift+S" title="Stops every device at once (Alt+Shift+S)" onClick=${stopFacility}>
    <svg viewBox="0 0 16 16" aria-hidden="true"><path d="M5 1h6l4 4v6l-4 4H5l-4-4V5z" /></svg>
    Stop facility
  </button>`;

/** @type {(attempt: Attempt) => string} Why there is no receipt, or what is wrong with it. */
function faultOf({ receipt, error = receipt?.error }) {
  if (error && error.mhs_code !== NO_ANSWER) return `${sentence(error.message)}.`;
  return receipt ? "" : `${memberName()} has not answered it.`;
}

/** @type {(attempt: Attempt, view: View | null, isLive: boolean) => Account} */
function accountOf(latest, view, isLive) {
  const { at, endedAt, receipt, madeSafe } = latest;
  if (!endedAt) return { tone: "warn", headline: "Stopping…" };
  const ids = [...new Set([...stoppedBy(receipt).map((it) => it.device_id), ...(view?.devices.keys() ?? [])])];
  const names = (/** @type {string[]} */ ids) => listed(ids.map(pathOf));
  // A view from before the stop's answer cannot speak of it.
  const present = isLive && view && view.askedAt >= endedAt ? view : null;
  const statusOf = (/** @type {string} */ id) => present?.safety.get(id);

  const doubtful = ids.filter((id) => (statusOf(id)?.estop.engaged ? !isSafe(statusOf(id)) : !madeSafe.has(id)));
  if (doubtful.length) return { tone: "bad", headline: URGE, detail: `No safe state from ${names(doubtful)}. ${receipt ? "" : faultOf(latest)}` };
  // Only the receipt can speak for the devices that this token does not see.
  const seesAll = present && present.devices.size > 0 && present.cluster.benches.every((bench) => bench.hidden_devices === 0);
  const namesAllFaults = receipt?.status === "completed" || stoppedBy(receipt).some((it) => !it.safe_state_achieved);
  if (!namesAllFaults && !seesAll) return { tone: "bad", headline: URGE, detail: faultOf(latest) };
  if (!isLive) return { tone: "warn", headline: "The state is not known.", detail: `The stop was confirmed at ${clock(at)}, and there is no contact now.` };
  if (!present) return { tone: "note", headline: `Stop confirmed at ${clock(at)}.` };

  const [hidden, seen] = [false, true].map((is) => ids.filter((id) => present.devices.has(id) === is));
  const unheard = seen.filter((id) => !statusOf(id));
  const released = seen.filter((id) => statusOf(id)?.estop.engaged === false);
  const safe = seen.length - unheard.length - released.length;
  const detail = [
    unheard.length > 0 && `No contact with ${names(unheard)}, which may have been reset since the stop at ${clock(at)}.`,
    released.length > 0 && `${counted(released.length, "device")} can act again.`,
    safe > 0 && `${counted(safe, "device is", "devices are")} stopped and in the safe state.`,
    (hidden.length > 0 || present.hidden > 0) && "What the devices that are hidden from you have done since is not known.",
  ].filter(Boolean).join(" ");
  if (unheard.length) return { tone: "warn", headline: `The state of ${counted(unheard.length, "device")} is not known.`, detail };
  if (released.length) return { tone: "warn", headline: `Reset since the stop at ${clock(at)}.`, detail };
  return { tone: "note", headline: `Stop confirmed at ${clock(at)}.`, detail };
}

export function StopReport() {
  const [latest, view, isLive] = [attempt.use(), facility.use(), useIsLive()];
  if (!latest) return null;
  const { tone, headline, detail } = accountOf(latest, view, isLive);
  return html`
    <${Banner} label="Stop report" tone=${tone} headline=${headline} onDismiss=${dismissStopReport}>
      ${detail} ${latest.receipt && html`<a href=${receiptLink(latest.receipt)}>Receipt</a>`}
    <//>`;
}
