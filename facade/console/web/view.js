// The facility at one moment, as a member described it, and what follows from that alone.

import { Failure } from "./api.js";
import { counted, listed, naturally } from "./text.js";

/**
 * @typedef {object} View
 * @property {Cluster} cluster
 * @property {boolean} hasQuorum
 * @property {Map<string, Summary>} devices Those that the token may read.
 * @property {number} hidden How many others there are. Only an operator is told.
 * @property {Map<string, Safety>} safety Only of the devices whose bench answered.
 * @property {Map<string, {status: Safety, at: number}>} lost What the others last said to this page, and when.
 * @property {(Running & {device_id: string})[]} running
 * @property {Approval[]} approvals
 * @property {Plan[]} plans
 * @property {WireError | null} inboxError Why approvals or plans may be missing.
 * @property {number} askedAt It has all that happened before this time, on the browser's clock.
 * @property {number} at When it arrived.
 */

/** The queries that a view is made of. */
export const QUERIES = {
  "x-fabric.status": {},
  "mhs.safety.status": { deadline_ms: 2000 },
  "x-fabric.approvals.list": {},
  "x-fabric.plans.list": {},
};

/** @type {(answers: import("./api.js").Answers, askedAt: number, summaries: Map<string, Summary>, earlier: View | null) => View} */
export function viewOf(answers, askedAt, summaries, earlier) {
  const [status, report, approvals, plans] = Object.keys(QUERIES).map((method) => answers[method]);
  if (status.error) throw new Failure(status.error.data);
  /** @type {Cluster} */
  const cluster = status.result;
  cluster.benches.sort((a, b) => naturally(a.name, b.name));
  /** @type {Safety[]} A single device's status comes by itself, and an error if no bench answers. */
  const statuses = report.result ? (report.result.devices ?? [report.result]) : [];
  const safety = new Map(statuses.map((entry) => [entry.device_id, entry]));
  const ids = cluster.benches.flatMap((bench) => bench.devices);
  /** @type {View["lost"]} */
  const lost = new Map();
  for (const id of ids.filter((id) => !safety.has(id))) {
    const status = earlier?.safety.get(id);
    const last = earlier && status ? { status, at: earlier.at } : earlier?.lost.get(id);
    if (last) lost.set(id, last);
  }
  return {
    cluster,
    hasQuorum: cluster.leader !== null,
    devices: new Map(ids.map((id) => [id, summaries.get(id) ?? { device_id: id, display_name: "" }])),
    hidden: cluster.benches.reduce((sum, bench) => sum + (bench.hidden_devices ?? 0), 0),
    safety,
    lost,
    running: statuses.flatMap(({ device_id, running = [] }) => running.map((it) => ({ ...it, device_id }))),
    approvals: approvals.result?.approvals ?? [],
    plans: plans.result?.plans ?? [],
    inboxError: (approvals.error ?? plans.error)?.data ?? null,
    askedAt,
    at: Date.now(),
  };
}

/** @type {(bench: Bench, view: View) => boolean} */
export const isSilent = (bench, view) => !bench.linked || bench.devices.some((id) => !view.safety.has(id));

export const silentBenches = (/** @type {View} */ view) => view.cluster.benches.filter((bench) => isSilent(bench, view));

/** Only an operator is told how many devices are hidden, or that none is. */
export const isToldOfHidden = (/** @type {View} */ view) => view.cluster.benches.every((bench) => bench.hidden_devices !== undefined);

/** @type {(view: View) => string | null} Why this token sees less than there is. */
export function hiddenInWords(view) {
  const { hidden, devices } = view;
  if (hidden) return `${counted(hidden, "device is", "devices are")} hidden from you, with their stops, alarms and unknown outcomes. A grant to read would show them.`;
  return !devices.size && !isToldOfHidden(view) ? "Any devices here are hidden from you: no grant lets you read one." : null;
}

/** @type {(view: View) => string[]} While there are any, an empty list does not mean that there is nothing. */
export function blindSpots(view) {
  const silent = silentBenches(view).map((bench) => bench.name);
  const unheard = silent.length > 0 && `No answer comes from ${listed(silent)}, so what is open or raised there may be missing.`;
  return [hiddenInWords(view), unheard].flatMap((it) => it || []);
}

/** @type {(view: View, id: string) => boolean} Whether the token may reset the device and take it to its safe state. */
export const mayAct = (view, id) => !view.cluster.benches.some((bench) => bench.read_only?.includes(id));

/** What decides whether a device takes commands. A refusal is out of date once this has changed. */
export function circumstancesOf(/** @type {View} */ view, /** @type {string} */ id) {
  const status = view.safety.get(id);
  if (!status) return "no contact";
  const { estop, armed, lockouts, lease, interlocks, unreachable, unsettled, last_cut } = status;
  const doors = interlocks.map((it) => it.state);
  return JSON.stringify([view.hasQuorum, estop.engaged, estop.epoch, armed, lockouts, lease?.epoch, doors, unreachable, unsettled, last_cut?.at]);
}
