// Whether the facility is well, at a glance.

import { concernsOf, outputInWords } from "../alarms.js";
import { inboxCount, useFacility, useIsLive } from "../facility.js";
import { html } from "../html.js";
import { Stops } from "../reset.js";
import { counted, naturally } from "../text.js";
import { useState } from "../vendor/hooks.js";
import { blindSpots, hiddenInWords, isToldOfHidden } from "../view.js";
import { Badge, Card, DeviceName, Icon, Notice, withCode } from "../widgets.js";
import { RunningWork } from "../work/running.js";
import { Benches } from "./benches.js";

/** @typedef {import("../alarms.js").Concern} Concern */

const FIRST_CONCERNS = 6;

/** @type {(view: import("../view.js").View, isLive: boolean, stops: Safety[], concerns: Concern[]) => [import("../widgets.js").Tone, string]} */
function verdict(view, isLive, stops, concerns) {
  if (!isLive) return ["unknown", "The facility's state is not known"];
  const unconfirmed = stops.filter((status) => !status.estop.confirmed).length;
  if (unconfirmed) return ["bad", `${counted(unconfirmed, "device has", "devices have")} not confirmed a stop`];
  const attention = `${counted(concerns.reduce((sum, { count = 1 }) => sum + count, 0), "thing needs", "things need")} attention`;
  if (stops.length) return ["bad", `${counted(stops.length, "device is", "devices are")} stopped${concerns.length ? `; ${attention}` : ""}`];
  if (concerns.length) return [concerns[0].tone, attention];
  if (view.hidden) return ["unknown", `${counted(view.hidden, "device is", "devices are")} hidden from you`];
  if (hiddenInWords(view)) return ["unknown", "The devices are hidden from you"];
  return ["good", isToldOfHidden(view) ? "No alarms" : "No alarms on the devices that you may read"];
}

/** @param {{concerns: Concern[]}} props */
function Concerns({ concerns }) {
  const [showsAll, setShowsAll] = useState(false);
  const toggle = concerns.length > FIRST_CONCERNS && html`
    <button class="small" onClick=${() => setShowsAll(!showsAll)}>${showsAll ? "Show fewer" : `Show all ${concerns.length}`}</button>`;
  return html`
    <${Card} title="Needs attention" aside=${toggle}>
      <ul class="concerns">
        ${concerns.slice(0, showsAll ? undefined : FIRST_CONCERNS).map(({ tone, subject, detail, href }) => html`
          <li><${Icon} tone=${tone} /><div><strong>${href ? html`<a href=${href}>${subject}</a>` : subject}</strong> ${withCode(detail)}</div></li>`)}
      </ul>
    <//>`;
}

function Outputs() {
  const [view, isLive] = [useFacility(), useIsLive()];
  const isInDoubt = (/** @type {Safety} */ { unreachable, estop }) => unreachable || (estop.engaged && !estop.confirmed);
  const statuses = [...view.safety.values()];
  const seesAll = isLive && isToldOfHidden(view) && !blindSpots(view).length && !statuses.some(isInDoubt);
  const on = statuses.flatMap(({ device_id, output }) => (output ? [{ device_id, output }] : []));
  on.sort((a, b) => naturally(a.device_id, b.device_id));
  if (!on.length) return html`<${Card} title="What is on"><p class="aside">${seesAll ? "Nothing." : "Nothing that can be seen from here."}</p><//>`;
  return html`
    <${Card} title="What is on">
      <ul class="concerns">
        ${on.map(({ device_id, output }) => html`
          <li><${Icon} tone=${output.state === "switching_off" ? "bad" : "note"} /><div><${DeviceName} id=${device_id} /> ${outputInWords(output)}</div></li>`)}
      </ul>
    <//>`;
}

/** @param {{cluster: Cluster, isLive: boolean}} props */
const Members = ({ cluster, isLive }) => html`
  <ul class="members" aria-label="Members">
    ${cluster.controls.map(({ name, online, voter }) => {
      if (!isLive) return html`<li><${Badge} tone="unknown">${name} not known<//></li>`;
      const role = !online ? "offline" : name === cluster.leader ? "leader" : voter ? "follower" : "catching up";
      return html`<li><${Badge} tone=${!online ? "bad" : voter ? "good" : "warn"}>${name} ${role}<//></li>`;
    })}
  </ul>`;

export function Overview() {
  const [view, isLive] = [useFacility(), useIsLive()];
  const { controls, benches } = view.cluster;
  const [concerns, stops] = [concernsOf(view), [...view.safety.values()].filter((status) => status.estop.engaged)];
  const [[tone, headline], hidden] = [verdict(view, isLive, stops, concerns), hiddenInWords(view)];
  const online = (/** @type {{online: boolean}[]} */ all) => all.filter((it) => it.online).length;
  const figures = [
    ["Members online", online(controls), controls.length],
    ["Benches online", online(benches), benches.length],
    ["Devices reported", view.safety.size, view.devices.size + view.hidden],
    ["In the inbox", `${inboxCount(view)}${blindSpots(view).length ? "+" : ""}`],
  ];
  return html`
    <div class="verdict ${tone}">
      <div>
        <h1 aria-live="polite"><${Icon} tone=${tone} />${headline}</h1>
        <${Members} cluster=${view.cluster} isLive=${isLive} />
      </div>
      <dl>
        ${figures.map(([name, count, of]) => html`
          <div><dt>${name}</dt><dd>${count}${of !== undefined && html`<small> of ${of}</small>`}</dd></div>`)}
      </dl>
    </div>
    ${hidden && html`<${Notice} tone="warn">${hidden} ${view.hidden > 0 && html`<a href="#/access">Add a grant</a>`}<//>`}
    <${Stops} stops=${stops} />
    ${concerns.length > 0 && html`<${Concerns} concerns=${concerns} />`}
    <div class="activity"><${RunningWork} /><${Outputs} /></div>
    <${Benches} view=${view} />`;
}
