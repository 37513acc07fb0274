// The facility stop: one press, no question, and a banner that follows the devices from then on.

import { NO_ANSWER, callAnyMember, commandId, errorOf } from "./api.js";
import { Banner } from "./banners.js";
import { facility, memberName, refresh, useIsLive } from "./facility.js";
import { html } from "./html.js";
import { receiptLink, route } from "./route.js";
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
 * @property {Map<string, number>} madeSafe When this page first heard that each device had confirmed it. That says nothing of the present.
 * @property {Map<string, string[]>} latches The times of the stops that each device was last seen with.
 * @property {Set<string>} wasReset A later stop of these is another stop, and does not bring this one back.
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
  /** @type {Attempt} */
  const pressed = { at: Date.now(), madeSafe: new Map(), latches: new Map(), wasReset: new Set() };
  attempt.set(pressed);
  const report = (/** @type {Partial<Attempt>} */ news) => {
    if (attempt.value?.madeSafe === pressed.madeSafe) attempt.set({ ...pressed, endedAt: Date.now(), ...news });
    refresh();
  };
  const slow = setTimeout(() => report({}), SLOW_MS);
  try {
    const receipt = await sendStop({});
    for (const device of stoppedBy(receipt)) if (device.safe_state_achieved) noteSafe(pressed, device.device_id);
    report({ receipt });
  } catch (thrown) {
    report({ error: errorOf(thrown) });
  }
  clearTimeout(slow);
}

/** @type {(attempt: Attempt, id: string) => void} */
const noteSafe = ({ madeSafe }, id) => void madeSafe.set(id, madeSafe.get(id) ?? Date.now());

const stoppedBy = (/** @type {Receipt | undefined} */ receipt) => receipt?.["x-vendor"]?.estop?.devices ?? [];
const isSafe = (/** @type {Safety | undefined} */ status) => status?.estop.engaged && status.estop.confirmed && status.output?.state !== "switching_off";

facility.watch((view) => {
  const latest = attempt.value;
  if (!view || !latest || view.askedAt < latest.at) return;
  for (const [id, status] of view.safety) {
    if (isSafe(status)) noteSafe(latest, id);
    if (!latest.madeSafe.has(id)) continue;
    // A reset takes all of a device's stops away, so this also finds one that fell between two views.
    const [earlier, times] = [latest.latches.get(id), status.estop.stops.map((stop) => stop.engaged_at)];
    if (earlier?.length && !earlier.some((time) => times.includes(time))) latest.wasReset.add(id);
    latest.latches.set(id, times);
  }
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
  const { at, endedAt, receipt, madeSafe, wasReset } = latest;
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
  const past = wasReset.size
    ? `${wasReset.size} of ${counted(ids.length, "device")} had been reset since the stop at ${clock(at)}`
    : `Stop confirmed by ${clock(Math.max(at, ...madeSafe.values()))}`;
  if (!isLive) return { tone: "warn", headline: "The state is not known.", detail: `${past}, and there is no contact now.` };
  if (!present) return { tone: "note", headline: `${past}.` };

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
  const reset = new Set([...wasReset, ...released]).size;
  if (reset) return { tone: "warn", headline: `${reset} of ${counted(ids.length, "device")} ${reset > 1 ? "were" : "was"} reset after the stop at ${clock(at)}.`, detail };
  return { tone: "note", headline: `${past}.`, detail: `It was pressed at ${clock(at)}. ${detail}` };
}

/** What a tab that pressed no stop must know of those that others did. */
function OthersStops() {
  const [view, isLive, { page }] = [facility.use(), useIsLive(), route.use()];
  const stopped = [...(view?.safety.values() ?? [])].filter((status) => status.estop.engaged);
  if (!view || !isLive || !stopped.length) return null;
  // When all that answer are stopped, the stop was most likely meant for the rest too.
  const meant = stopped.length === view.safety.size ? [...view.devices.keys()] : stopped.map((status) => status.device_id);
  const doubtful = meant.filter((id) => !isSafe(view.safety.get(id)));
  if (doubtful.length) {
    const headline = `${counted(doubtful.length, "device")} may not have stopped. Use the physical stops.`;
    return html`<${Banner} label="Stopped devices" tone="bad" headline=${headline}>No safe state is known of ${listed(doubtful.map(pathOf))}.<//>`;
  }
  // These pages show stops themselves.
  if (page === "overview" || page === "device") return null;
  const headline = `${counted(stopped.length, "device is", "devices are")} stopped.`;
  return html`<${Banner} label="Stopped devices" tone="warn" headline=${headline}><a href="#/overview">See why</a><//>`;
}

export function StopReport() {
  const [latest, view, isLive] = [attempt.use(), facility.use(), useIsLive()];
  if (!latest) return html`<${OthersStops} />`;
  const { tone, headline, detail } = accountOf(latest, view, isLive);
  return html`
    <${Banner} label="Stop report" tone=${tone} headline=${headline} onDismiss=${dismissStopReport}>
      ${detail} ${latest.receipt && html`<a href=${receiptLink(latest.receipt)}>Receipt</a>`}
    <//>`;
}
