// Releasing stops. A person sees each stop first, and releases only the ones that were shown.

import { me } from "./account.js";
import { stopInWords, stopKey } from "./alarms.js";
import { DEADLINE_MS, Failure, call, commandId, errorOf } from "./api.js";
import { facility, refresh, useFacility } from "./facility.js";
import { Form } from "./forms.js";
import { html } from "./html.js";
import { announce } from "./notices.js";
import { dismissStopReport, stopPresses } from "./stop.js";
import { counted, listed, naturally, pathOf } from "./text.js";
import { useLayoutEffect, useRef, useState } from "./vendor/hooks.js";
import { mayAct } from "./view.js";
import { Card, Icon, Notice, isPhysical } from "./widgets.js";

const SESSION_TTL_S = 60;

/** @type {(shown: Safety, isWanted: () => boolean) => Promise<void>} */
async function release(shown, isWanted) {
  const params = { device_id: shown.device_id, deadline_ms: DEADLINE_MS };
  const { session_id } = await call("mhs.session.open", { device_ids: [shown.device_id], ttl_s: SESSION_TTL_S });
  try {
    if (!isWanted()) return;
    // With the epoch, the bench refuses it if a stop has come since this list was shown.
    const terms = { session_id, command_id: commandId(), "x-fabric": { epoch: shown.estop.epoch } };
    // If it waited in a queue, it could undo a stop that was pressed meanwhile.
    /** @type {Receipt} */
    const receipt = await call("mhs.safety.reset", { ...params, ...terms }, { lane: "urgent" });
    if (receipt.error && receipt.error.details?.reason !== "not_latched") throw new Failure(receipt.error);
  } finally {
    // One that stays open expires.
    await call("mhs.session.close", { session_id }).catch(() => {});
  }
}

/**
 * @param {[string, string][]} entries Each is a device's id, and what there is to say of it.
 * @returns Each thing once, with its devices.
 */
function grouped(entries) {
  /** @type {Map<string, string[]>} */
  const groups = new Map();
  for (const [id, text] of entries) groups.set(text, [...(groups.get(text) ?? []), pathOf(id)]);
  return [...groups].map(([text, paths]) => ({ text, paths: [...new Set(paths)].sort(naturally) }));
}

/** @type {(statuses: Safety[]) => [string, string][]} */
function eachStop(statuses) {
  const all = statuses.flatMap(({ device_id, estop }) => estop.stops.map((stop) => ({ device_id, stop, key: stopKey(stop) })));
  return [...new Set(all.map((it) => it.key))].flatMap((key) => {
    const alike = all.filter((it) => it.key === key);
    const text = stopInWords(alike.map((it) => it.stop));
    return alike.map((it) => /** @type {[string, string]} */ ([it.device_id, text]));
  });
}

/** @param {{stops: Safety[]}} props */
const StopList = ({ stops }) => html`
  <ul class="concerns">
    ${grouped(eachStop(stops)).map(
      ({ text, paths }) => html`<li><${Icon} tone="bad" /><div>Stopped ${text}<p class="aside">${listed(paths, 21)}</p></div></li>`,
    )}
  </ul>`;

/** @param {{stops: Safety[]}} props The statuses of the latched devices. */
export function Stops({ stops }) {
  const view = useFacility();
  const [shown, setShown] = useState(/** @type {Safety[] | null} */ (null));
  const [done, setDone] = useState(/** @type {number | null} */ (null));
  const [refusals, setRefusals] = useState(/** @type {[string, string][]} */ ([]));
  const refusedAt = useRef(/** @type {Map<string, number | undefined>} */ (new Map()));
  const [isHalted, back] = [useRef(false), useRef(/** @type {HTMLElement | null} */ (null))];
  useLayoutEffect(() => back.current?.focus(), [shown]);
  // Nothing is released behind a page that the person has left.
  useLayoutEffect(() => () => void (isHalted.current = true), []);

  async function releaseShown() {
    const refused = /** @type {[string, string][]} */ ([]);
    const presses = stopPresses();
    let isLast = false;
    isHalted.current = false;
    setDone(0);
    const isWanted = () => !isHalted.current && presses === stopPresses();
    for (const [index, status] of (shown ?? []).entries()) {
      if (!isWanted()) break;
      isLast = index + 1 === shown?.length;
      await release(status, isWanted).catch((thrown) => refused.push([status.device_id, errorOf(thrown).message]));
      setDone(index + 1);
    }
    if (!isLast) announce("warn", html`<strong>The reset was cut short,</strong> and left some devices stopped.`);
    if (isWanted() && !refused.length) dismissStopReport();
    await refresh();
    refusedAt.current = new Map(refused.map(([id]) => [id, facility.value?.safety.get(id)?.estop.epoch]));
    setRefusals(refused);
    setDone(null);
    setShown(null);
  }

  function leave() {
    isHalted.current = true;
    if (done === null) setShown(null);
  }

  if (!stops.length && !shown) return null;
  const own = stops.filter((status) => mayAct(view, status.device_id) && (me().isOperator || !isPhysical(status.mode)));
  const open = own.length ? html`<button onClick=${() => setShown(own)}>Reset…</button>` : html`<span class="aside">You may not reset ${stops.length > 1 ? "these" : "it"}.</span>`;
  // A refusal is about the latch that it met, and goes with that.
  const standing = refusals.filter(([id]) => stops.some((it) => it.device_id === id && it.estop.epoch === refusedAt.current.get(id)));
  return html`
    <${Card} title="Stops" aside=${!shown && open}>
      <${StopList} stops=${shown ?? stops} />
      ${!shown && grouped(standing).map(
        ({ text, paths }) => html`<${Notice} tone="bad"><strong>Not reset: ${listed(paths)}.</strong> ${text}<//>`,
      )}
      ${shown && html`
        <${Form} label="Reset" onSend=${releaseShown}>
          <p>Check that the cause is gone. Nothing resumes by itself, but commands will be taken again. The record will name ${me().id}.</p>
          ${shown.length > 1 && html`<p class="aside">Stay on this page until it is done: leaving ends the reset.</p>`}
          <div class="buttons">
            <button class="primary">Reset ${counted(shown.length, "device")}</button>
            <button type="button" ref=${back} onClick=${leave}>Leave stopped</button>
            ${done !== null && html`<progress max=${shown.length} value=${done} aria-label="Devices done" /> ${done} of ${shown.length}`}
          </div>
        <//>`}
    <//>`;
}
