import { me } from "../account.js";
import { alarmsOf } from "../alarms.js";
import { call } from "../api.js";
import { useAnswer } from "../asking.js";
import { Receipts } from "../evidence/table.js";
import { useFacility, useIsLive } from "../facility.js";
import { Freshness } from "../freshness.js";
import { html } from "../html.js";
import { Stops } from "../reset.js";
import { evidenceLink, historyLink } from "../route.js";
import { pathOf } from "../text.js";
import { circumstancesOf } from "../view.js";
import { Card, ModeTag, Notice, Problem, Unloaded, withCode } from "../widgets.js";
import { RunningWork } from "../work/running.js";
import { commands, isUnderWay } from "./commands.js";
import { Controls } from "./controls.js";
import { Custody } from "./custody.js";
import { Fidelity, Limits, Safeguards } from "./envelope.js";
import { Output } from "./output.js";
import { Readings } from "./readings.js";

const RECENT_RECEIPTS = 10;
const RECEIPTS_EVERY_MS = 5000;
/** A bench can be reloaded with other limits. */
const MANIFEST_EVERY_MS = 10_000;

/** @param {{device: Manifest}} props */
function Recent({ device }) {
  const { device_id } = device;
  const ended = Object.values(commands.use()).flatMap((command) => (isUnderWay(command) ? [] : [command?.id]));
  const search = () => call("x-fabric.evidence.search", { device_id, limit: RECENT_RECEIPTS });
  const asked = useAnswer(search, [], RECEIPTS_EVERY_MS, [ended.join(), circumstancesOf(useFacility(), device_id)]);
  const { answer, error } = asked;
  const more = html`<span><${Freshness} of=${asked} /> <a href=${evidenceLink({ device: pathOf(device_id) })}>Search all</a></span>`;
  return html`
    <${Card} title="Recent receipts" aside=${more}>
      <${Problem} error=${error} />
      <${Receipts} receipts=${answer?.receipts} device=${device} />
    <//>`;
}

/** @param {{rest: string}} props `rest` is the device's path. */
export function Device({ rest }) {
  const device_id = `mhs://${me().facility}/${rest}`;
  const view = useFacility();
  const status = view.safety.get(device_id);
  // An old stop or alarm is still worth showing. An old “closed”, “armed” or “off” is not.
  const present = useIsLive() ? status : undefined;
  const inForms = Object.values(commands.use()).map((command) => (command?.phase === "lost" ? undefined : command?.id));
  const describe = () => call("mhs.devices.get", { device_id, include_state: false });
  /** @type {{answer?: Manifest, error?: WireError}} */
  const { answer: device, error } = useAnswer(describe, [], MANIFEST_EVERY_MS, [status?.mode, view.devices.has(device_id)]);
  if (!device || error?.mhs_code === "MHS.DEVICE.UNKNOWN") return html`<${Unloaded} title=${rest} error=${error} />`;

  const alarms = alarmsOf(view, device_id).filter(({ kind }) => kind === "listed" || (status && (!kind || kind === "outcome")));
  return html`
    <div class="heading">
      <h1>${rest}</h1>
      <${ModeTag} mode=${device.mode} />
      <span class="tag">risk ${device.safety.risk_class}</span>
      <a href=${historyLink(device_id)}>History</a>
      <p class="aside"><strong>${device.display_name}.</strong> ${device.profile.summary}</p>
    </div>
    ${alarms.map(({ tone, detail, kind }) => html`
      <${Notice} tone=${tone}>
        ${withCode(detail)} ${kind === "outcome" && html`<a href="#/inbox">Resolve it in the inbox</a>`}
        ${kind === "listed" && html`<a href="#/alarms">See the alarms</a>`}
      <//>`)}
    <${Stops} stops=${status?.estop.engaged ? [status] : []} />
    <${RunningWork} device_id=${device_id} except=${inForms} />
    <div class="columns device start" key=${device.instance_id}>
      <div>
        ${device.resources.map((resource) => html`<${Readings} key=${resource.resource_id} device=${device} resource=${resource} />`)}
        <${Limits} device=${device} status=${status} />
        <${Safeguards} device=${device} status=${present} />
      </div>
      <div>
        <${Output} device=${device} status=${present} />
        <${Controls} device=${device} />
        <${Custody} device=${device} status=${present} />
        <${Fidelity} device=${device} />
      </div>
    </div>
    <${Recent} device=${device} />`;
}
