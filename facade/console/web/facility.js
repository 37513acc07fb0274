// The facility as the member last described it, and how far that can be trusted.

import { Failure, batch, call, errorOf } from "./api.js";
import { repeat } from "./repeat.js";
import { Store } from "./store.js";
import { naturally } from "./text.js";

const POLL_MS = 2000;
/** A silent bench makes a poll take 2.5 s, and that alone must not look like a lost link. */
const STALE_MS = 8000;
const PATIENCE_MS = 15_000;
const SUMMARIES_EVERY_MS = 60_000;

/**
 * @typedef {object} View
 * @property {Cluster} cluster
 * @property {Map<string, Summary>} devices
 * @property {Map<string, Safety>} safety Only of the devices whose bench answered.
 * @property {Approval[]} approvals
 * @property {Plan[]} plans
 * @property {WireError | null} inboxError Why approvals or plans may be missing.
 * @property {number} askedAt
 * @property {number} at When it arrived, on the browser's clock.
 */

export const facility = new Store(/** @type {View | null} */ (null));

/** @typedef {{state: "connecting" | "live" | "stale" | "down", error?: WireError}} LinkState */
export const link = new Store(/** @type {LinkState} */ ({ state: "connecting" }));

/** A hook: the view. Pages are shown only once there is one. */
export const useFacility = () => /** @type {View} */ (facility.use());

let summaries = { devices: /** @type {Map<string, Summary>} */ (new Map()), at: 0 };

/** @param {Cluster} cluster */
async function devicesOf(cluster) {
  const ids = cluster.benches.flatMap((bench) => bench.devices);
  const { devices, at } = summaries;
  if (ids.length !== devices.size || !ids.every((id) => devices.has(id)) || Date.now() - at > SUMMARIES_EVERY_MS) {
    /** @type {{devices: Summary[]}} */
    const listed = await call("mhs.devices.list", {}, { lane: "poll" });
    summaries = { devices: new Map(listed.devices.map((device) => [device.device_id, device])), at: Date.now() };
  }
  return summaries.devices;
}

/** @returns {Promise<View>} */
async function look() {
  const calls = {
    "x-fabric.status": {},
    "mhs.safety.status": { deadline_ms: 2000 },
    "x-fabric.approvals.list": {},
    "x-fabric.plans.list": {},
  };
  const askedAt = Date.now();
  const answers = await batch(calls, { lane: "poll", patienceMs: PATIENCE_MS });
  const [status, safety, approvals, plans] = Object.keys(calls).map((method) => answers[method]);
  if (status.error) throw new Failure(status.error.data);
  /** @type {Cluster} */
  const cluster = status.result;
  cluster.benches.sort((a, b) => naturally(a.name, b.name));
  /** @type {Safety[]} A single device's status comes by itself, and an error if no bench answers. */
  const statuses = safety.result ? (safety.result.devices ?? [safety.result]) : [];
  return {
    cluster,
    devices: await devicesOf(cluster),
    safety: new Map(statuses.map((entry) => [entry.device_id, entry])),
    approvals: approvals.result?.approvals ?? [],
    plans: plans.result?.plans ?? [],
    inboxError: (approvals.error ?? plans.error)?.data ?? null,
    askedAt,
    at: Date.now(),
  };
}

async function poll() {
  try {
    facility.set(await look());
    if (link.value.state !== "live") link.set({ state: "live" });
  } catch (thrown) {
    link.set({ state: "down", error: errorOf(thrown) });
  }
}

let latest = Promise.resolve();
let isQueued = false;

/** Looks again, after the look that is under way. So answers arrive in order, on one connection. */
export function refresh() {
  if (!isQueued) {
    isQueued = true;
    latest = latest.then(() => {
      isQueued = false;
      return poll();
    });
  }
  return latest;
}

function markIfStale() {
  const isOld = facility.value && Date.now() - facility.value.at > STALE_MS;
  if (isOld && link.value.state === "live") link.set({ state: "stale" });
}

export function watchFacility() {
  repeat(refresh, POLL_MS);
  setInterval(markIfStale, 500);
  // A browser slows the timers of a hidden tab, and a tablet stops them.
  document.addEventListener("visibilitychange", () => {
    markIfStale();
    if (!document.hidden) refresh();
  });
}

export const waitsForPerson = (/** @type {Plan} */ plan) => ["awaiting_decision", "awaiting_person", "paused"].includes(plan.state);

export const unsettledIn = (/** @type {View} */ view) => [...view.safety.values()].flatMap((it) => it.unsettled);

export const inboxCount = (/** @type {View} */ view) =>
  view.approvals.length + unsettledIn(view).length + view.plans.filter(waitsForPerson).length;
