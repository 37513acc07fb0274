// What a person on duty must know of a device, and of the facility.

import { inboxCount } from "./facility.js";
import { deviceLink } from "./route.js";
import { clock, counted, listed, pathOf, quantity, tagged } from "./text.js";
import { isSilent } from "./view.js";

/** @typedef {import("./widgets.js").Tone} Tone */
/** @typedef {{tone: Tone, word: string, detail: string, kind?: "stop" | "outcome" | "output" | "work" | "listed"}} Alarm */
/** @typedef {{tone: Tone, subject: string, detail: string, href?: string, count?: number}} Concern */
/** @typedef {import("./view.js").View} View */

/** One press can reach a device through several members, so stops of one author and reason are told as one. */
export const stopKey = (/** @type {Stop} */ stop) => JSON.stringify([stop.engaged_by, stop.reason]);

/** @param {Stop[]} alike Stops with one key. */
export function stopInWords(alike) {
  const times = alike.map((it) => Date.parse(it.engaged_at));
  const [first, last] = [clock(Math.min(...times)), clock(Math.max(...times))];
  return `by ${alike[0].engaged_by} ${first === last ? `at ${first}` : `between ${first} and ${last}`}: ${quantity(alike[0].reason)}`;
}

const stopsInWords = (/** @type {Stop[]} */ stops) =>
  [...new Set(stops.map(stopKey))].map((key) => stopInWords(stops.filter((it) => stopKey(it) === key))).join("; ");

/** The alarm list's entries that are raised, and not shelved. */
export const raisedIn = (/** @type {View} */ view) => view.cluster.alarms.filter((alarm) => !alarm.shelved);

/** Not those that the benches' and the devices' own status tells already. */
const listedIn = (/** @type {View} */ view) =>
  raisedIn(view).filter(({ id, kind }) => kind !== "offline" && kind !== "stop" && !id.endsWith(":on.unreachable"));

/** @type {(alarm: Api.AlarmStatus) => Alarm} */
function fromList({ state, severity, message, guidance }) {
  const tone = severity === "major" && state !== "unacknowledged" ? "bad" : "warn";
  const title = { acknowledged: "Acknowledged alarm", unacknowledged: "Ended alarm, not acknowledged" }[/** @type {string} */ (state)] ?? "Alarm";
  return { tone, word: state === "unacknowledged" ? "Ended alarm" : "Alarm", detail: `${title}: ${message}. ${guidance}`, kind: "listed" };
}

const GRAVEST_FIRST = ["unknown", "bad", "warn", "note"];

/** @type {(view: View, id: string) => Alarm[]} All that there is to know of a device, the gravest first. */
export function alarmsOf(view, id) {
  const alarms = [...conditionsOf(view.safety.get(id)), ...listedIn(view).filter((it) => it.device_id === id).map(fromList)];
  return alarms.sort((a, b) => GRAVEST_FIRST.indexOf(a.tone) - GRAVEST_FIRST.indexOf(b.tone));
}

/** @param {Output} output */
export function outputInWords({ state, since, principal, is_plan }) {
  const who = is_plan ? `a plan of ${principal}` : principal;
  const whose = {
    owned: `owned by ${who}${is_plan ? ". It stays on at least until the plan ends, even while the plan waits" : ""}`,
    left_on: `left on by ${who}`,
    abandoned: `abandoned by ${who}`,
    switching_off: "and MAY STILL BE ON: its safe state was ordered, and is NOT confirmed",
    unowned: "not set through Labfabric",
  };
  return `On since ${clock(since)}, ${whose[state]}.`;
}

/**
 * What a device's own status says. Without one, the device's bench did not answer.
 * @param {Safety | undefined} status
 * @returns {Alarm[]}
 */
function conditionsOf(status) {
  if (!status) return [{ tone: "unknown", word: "No contact", detail: "Its bench does not answer, so its state is not known." }];
  const { estop, output, arming, lease, unsettled, running = [], calibration_overdue: due } = status;
  /** @type {Alarm[]} */
  const alarms = [];
  /** @type {(tone: Tone, word: string, detail: string, kind?: Alarm["kind"]) => void} */
  const raise = (tone, word, detail, kind) => void alarms.push({ tone, word, detail, kind });

  if (estop.engaged && !estop.confirmed) raise("bad", "Unconfirmed", "It is latched, but has NOT confirmed its safe state.");
  if (output?.state === "switching_off") raise("bad", "May be on", outputInWords(output));
  if (estop.engaged) raise("bad", "Stopped", `Stopped ${stopsInWords(estop.stops)}`, "stop");
  if (estop.engaged && estop.escapes) raise("bad", "Came on", `It left its safe state ${counted(estop.escapes, "time")} while it was stopped.`);
  if (status.unreachable) raise("bad", "Not answering", "The latest read did not reach the instrument.");
  if (unsettled.length) raise("warn", "Unsettled", `The outcome of ${counted(unsettled.length, "command")} is unknown.`, "outcome");
  for (const { id, state } of status.interlocks) {
    if (state !== "closed") raise("warn", `Interlock ${state}`, `The interlock ${id} is ${state}.`);
  }
  for (const lockout of status.lockouts ?? []) raise("warn", "Locked out", `Locked out ${tagged(lockout)}`);
  if (due) raise("warn", "Calibration due", `Its calibration was due on ${due}.`);
  for (const { cancelled_by } of running) {
    if (cancelled_by) raise("warn", "Stopping", `${cancelled_by} has cancelled its work, and it has not confirmed its stop.`);
  }
  if (running.length) raise("note", "Running", "An operation is running.", "work");
  if (output?.state === "abandoned") raise("warn", "On, abandoned", outputInWords(output));
  else if (output && output.state !== "switching_off") raise("note", "On", outputInWords(output), "output");
  if (!status.armed) raise("note", "Not armed", arming?.armed === false ? `Disarmed ${tagged(arming)}` : "It is not armed, so it refuses commands.");
  if (lease) raise("note", "Leased", `Leased by ${lease.principal}.`);
  return alarms;
}

/**
 * All that needs a person, but for plain stops, which are shown with their reset.
 * @param {View} view
 * @returns {Concern[]}
 */
export function concernsOf(view) {
  const { leader, controls, benches } = view.cluster;
  /** @type {Concern[]} */
  const concerns = [];
  /** @type {(tone: Tone, found: {name: string}[], detail: string) => void} */
  const group = (tone, found, detail) => {
    if (found.length) concerns.push({ tone, subject: listed(found.map((it) => it.name)), detail });
  };

  if (!leader) concerns.push({ tone: "bad", subject: "Cluster", detail: "This member knows no leader." });
  for (const alarm of listedIn(view)) {
    const [{ tone, detail }, id] = [fromList(alarm), alarm.device_id];
    concerns.push({ tone, subject: id ? pathOf(id) : alarm.process, detail, href: id ? deviceLink(id) : undefined });
  }
  for (const bench of benches) if (bench.fork) group("bad", [bench], `Its chain has forked: ${bench.fork.reason}`);
  const sound = benches.filter((bench) => !bench.fork);
  group("bad", sound.filter((bench) => !bench.online), "Offline. Instruments there may still be running.");
  group("warn", sound.filter((bench) => bench.online && isSilent(bench, view)), "Online, but not answering this member.");
  group("warn", controls.filter((member) => !member.online), "Control member offline.");
  for (const [id, status] of view.safety) {
    for (const { tone, detail, kind } of conditionsOf(status)) {
      if (!kind && tone !== "note") concerns.push({ tone, subject: pathOf(id), detail, href: deviceLink(id) });
    }
  }
  const waiting = inboxCount(view);
  if (waiting) concerns.push({ tone: "warn", subject: "Inbox", detail: `${counted(waiting, "item waits", "items wait")} for a person.`, href: "#/inbox", count: waiting });
  if (view.inboxError) concerns.push({ tone: "warn", subject: "Inbox", detail: `It cannot be read: ${view.inboxError.message}` });
  return concerns.sort((a, b) => Number(b.tone === "bad") - Number(a.tone === "bad"));
}
