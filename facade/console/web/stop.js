// The facility stop: one press, no question, and an account of what it achieved.

import { me } from "./account.js";
import { NO_ANSWER, call, errorOf } from "./api.js";
import { facility, refresh } from "./facility.js";
import { html } from "./html.js";
import { receiptLink } from "./route.js";
import { Store } from "./store.js";
import { clock, counted, listed, pathOf } from "./text.js";
import { Explanation, Notice } from "./widgets.js";

/** Past this, a person is told not to wait for the answer. */
const SLOW_MS = 3000;
const PATIENCE_MS = 60_000;

/** @typedef {{at: number, isSlow?: boolean, answeredAt?: number, receipt?: Receipt, error?: WireError}} Attempt */
const attempt = new Store(/** @type {Attempt | null} */ (null));

let presses = 0;

/** How often the stop was pressed in this tab. A reset that is under way gives up at the next. */
export const stopPresses = () => presses;

/** Every press is sent: an earlier one may be stuck. Only the latest is reported. */
export async function stopFacility() {
  const [at, press] = [Date.now(), ++presses];
  const report = (/** @type {Partial<Attempt>} */ news) => press === presses && attempt.set({ at, ...news });
  report({});
  const slow = setTimeout(() => report({ isSlow: true }), SLOW_MS);
  const params = { reason: "the console's stop button" };
  try {
    const receipt = await call("mhs.safety.estop", params, { lane: "urgent", patienceMs: PATIENCE_MS });
    report({ receipt, answeredAt: Date.now() });
  } catch (thrown) {
    report({ error: errorOf(thrown) });
  }
  clearTimeout(slow);
  refresh();
}

/** After a reset, the account of a stop no longer describes the facility. */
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

/** @type {(attempt: Attempt, view: import("./facility.js").View | null) => [import("./widgets.js").Tone, import("./html.js").Content]} */
function account({ at, isSlow, answeredAt = Infinity, receipt, error }, view) {
  const urge = html`<strong>The stop is not confirmed. Use the physical stops.</strong>`;
  if (error?.mhs_code === NO_ANSWER || isSlow) return ["bad", html`${urge} ${me().member} has not answered.`];
  if (error) return ["bad", html`${urge}<${Explanation} error=${error} />`];
  if (!receipt) return ["warn", html`<strong>Stopping…</strong>`];
  const devices = receipt["x-vendor"]?.estop?.devices ?? [];
  const doubtful = devices.filter((device) => !device.safe_state_achieved).map((device) => pathOf(device.device_id));
  const record = html`<a href=${receiptLink(receipt)}>Receipt</a>`;
  const released = view && view.askedAt > answeredAt ? devices.filter((it) => view.safety.get(it.device_id)?.estop.engaged === false) : [];
  if (released.length && !doubtful.length) {
    return ["warn", html`<strong>Reset since the stop at ${clock(at)}:</strong> ${counted(released.length, "device")} can act again. ${record}`];
  }
  if (receipt.status === "completed" && !doubtful.length) {
    return ["note", html`<strong>Stop confirmed at ${clock(at)}.</strong> ${counted(devices.length, "device")} reached the safe state. ${record}`];
  }
  const which = doubtful.length ? `No safe state from ${listed(doubtful)}.` : receipt.error?.message;
  return ["bad", html`${urge} ${which} ${record}`];
}

export function StopReport() {
  const [latest, view] = [attempt.use(), facility.use()];
  if (!latest) return null;
  const [tone, content] = account(latest, view);
  return html`
    <section class="banner" aria-label="Stop report">
      <${Notice} tone=${tone}>${content}<//>
      <button class="small" onClick=${dismissStopReport}>Dismiss</button>
    </section>`;
}
