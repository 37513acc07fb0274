// Every bench, with a tile for each of its devices.

import { alarmsOf } from "../alarms.js";
import { html } from "../html.js";
import { deviceLink } from "../route.js";
import { duration, pathOf, rounded, unitSign } from "../text.js";
import { useState } from "../vendor/hooks.js";
import { isSilent } from "../view.js";
import { Badge, Card, Icon, ModeTag } from "../widgets.js";

/** @typedef {import("../facility.js").View} View */

/** @type {(bench: Bench, view: View) => [import("../widgets.js").Tone, string]} */
function stateOf(bench, view) {
  if (bench.fork) return ["bad", "Forked"];
  if (!bench.online) return ["bad", "Offline"];
  return isSilent(bench, view) ? ["warn", "Silent"] : ["good", "Online"];
}

/** A bench reads each device every 5 s, unless its file says otherwise. */
const FRESH_MS = 15_000;

/** @param {{status?: Safety}} props */
function MainReading({ status }) {
  const reading = status?.main_reading;
  if (!reading || status.unreachable) return html`<span class="reading old"><span class="value">–</span></span>`;
  const { field, value, unit, age_ms } = reading;
  const isOld = age_ms > FRESH_MS;
  return html`
    <span class="reading ${isOld ? "old" : ""}">
      <span class="value">${value === null ? "no value" : html`${rounded(value, 5)} <small>${unitSign(unit)}</small>`}</span>
      ${" "}<span class="aside">${field}${isOld && `, ${duration(age_ms)} ago`}</span>
    </span>`;
}

/** @param {{id: string, view: View}} props */
function Tile({ id, view }) {
  const [status, summary] = [view.safety.get(id), view.devices.get(id)];
  const [alarms, mode] = [alarmsOf(view, id), (status ?? summary)?.mode];
  const { tone, word } = alarms[0] ?? { tone: "good", word: "Clear" };
  const more = alarms.slice(1).filter((alarm) => alarm.tone !== "note").length;
  const user = status?.running?.[0]?.principal ?? status?.output?.principal ?? status?.lease?.principal;
  const title = [summary?.display_name, ...alarms.map((alarm) => alarm.detail)].join("\n");
  return html`
    <a class="tile ${tone}" href=${deviceLink(id)} title=${title}>
      <span class="head"><strong>${pathOf(id).split("/").slice(1).join("/")}</strong> ${mode && html`<${ModeTag} mode=${mode} />`}</span>
      <${MainReading} status=${status} />
      <span class="state"><${Icon} tone=${tone} /> ${word}${more > 0 && `, and ${more} more`}</span>
      ${user && html`<span class="user aside">${user}</span>`}
    </a>`;
}

/** @param {{view: View}} props */
export function Benches({ view }) {
  const [filter, setFilter] = useState("");
  const [onlyAlarms, setOnlyAlarms] = useState(false);
  const wanted = filter.trim().toLowerCase();
  const fits = (/** @type {string} */ id) =>
    `${pathOf(id)} ${view.devices.get(id)?.display_name}`.toLowerCase().includes(wanted) &&
    (!onlyAlarms || alarmsOf(view, id).some((alarm) => alarm.tone !== "note"));
  const rows = view.cluster.benches
    .map((bench) => ({ bench, ids: bench.devices.filter(fits) }))
    .filter(({ ids }) => ids.length || !(wanted || onlyAlarms));
  const filters = html`
    <div class="buttons">
      <label class="check"><input type="checkbox" onChange=${() => setOnlyAlarms(!onlyAlarms)} /> Only alarms</label>
      <input type="search" aria-label="Find a bench or device" placeholder="Find a bench or device"
        onInput=${(/** @type {{currentTarget: HTMLInputElement}} */ event) => setFilter(event.currentTarget.value)} />
    </div>`;
  return html`
    <${Card} title="Benches" aside=${filters}>
      ${!rows.length && html`<p class="aside">${view.cluster.benches.length ? "No device matches." : "No bench has joined yet."}</p>`}
      ${rows.map(({ bench, ids }) => {
        const [tone, word] = stateOf(bench, view);
        return html`
          <div class="bench" key=${bench.name} role="group" aria-label=${bench.name}>
            <div><h3>${bench.name}</h3><${Badge} tone=${tone}>${word}<//></div>
            <div class="tiles">
              ${ids.map((id) => html`<${Tile} key=${id} id=${id} view=${view} />`)}
              ${!ids.length && html`<p class="aside">${bench.hidden_devices === 0 ? "It has no device." : "Any devices there are hidden from you."}</p>`}
            </div>
          </div>`;
      })}
    <//>`;
}
