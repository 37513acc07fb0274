// The one store of the facility's state, and how far that can be trusted. Pages derive what they say
// from it. The member pushes each change; where a proxy passes no WebSocket, the page polls.

import { me } from "./account.js";
import { batch, call, errorOf } from "./api.js";
import { doubtMember, failOver, learnMembers, member } from "./members.js";
import { pause, repeat } from "./repeat.js";
import { Store } from "./store.js";
import { QUERIES, viewOf } from "./view.js";
import { Watch } from "./watch.js";

export { blindSpots } from "./view.js";

/** @typedef {import("./view.js").View} View */

const POLL_MS = 2000;
const WATCH_AGAIN_MS = 10_000;
const FAIL_OVER_EVERY_MS = 500;
/** A silent bench stretches the time between two answers to 4.5 s, and that must not look like a lost link. */
const STALE_MS = 8000;
const PATIENCE_MS = 15_000;
const LOOK_EVERY_MS = 250;
const SUMMARIES_EVERY_MS = 60_000;

export const facility = new Store(/** @type {View | null} */ (null));

/** @typedef {{state: "connecting" | "live" | "stale" | "down", error?: WireError}} LinkState */
export const link = new Store(/** @type {LinkState} */ ({ state: "connecting" }));

/** A hook: the view. Pages are shown only once there is one. */
export const useFacility = () => /** @type {View} */ (facility.use());

/** A hook: whether the view is of the present. If not, it says only how things were. */
export const useIsLive = () => link.use().state === "live";

export const memberName = () => member.value.name || me().member;

let summaries = { devices: /** @type {Map<string, Summary>} */ (new Map()), askedAt: 0 };

/** Names and modes seldom change, so they are not part of each view's queries. */
async function renewSummaries(/** @type {View} */ view) {
  const isWhole = [...view.devices.keys()].every((id) => summaries.devices.has(id));
  if (Date.now() - summaries.askedAt < (isWhole ? SUMMARIES_EVERY_MS : POLL_MS)) return;
  summaries.askedAt = Date.now();
  /** @type {{devices: Summary[]} | null} */
  const listed = await call("mhs.devices.list", {}, { lane: "poll" }).catch(() => null);
  if (listed) summaries.devices = new Map(listed.devices.map((device) => [device.device_id, device]));
}

/** When the member last answered, even if only with errors. */
let heardAt = 0;

/** @type {(answers: import("./api.js").Answers, askedAt: number) => void} */
function take(answers, askedAt) {
  heardAt = Date.now();
  try {
    const view = viewOf(answers, askedAt, summaries.devices, facility.value);
    learnMembers(me().facility, view.cluster.controls);
    facility.set(view);
    if (link.value.state !== "live") link.set({ state: "live" });
    renewSummaries(view);
  } catch (thrown) {
    link.set({ state: "down", error: errorOf(thrown) });
  }
}

/** @type {Watch | null} */
let watch = null;
let watchedAt = 0;

function onWatchEnded() {
  watch = null;
  doubtMember();
  // This finds out why: the token may have been refused, or the member may be gone.
  refresh();
}

async function poll() {
  const [askedAt, asked] = [Date.now(), member.value];
  try {
    const answers = await batch(QUERIES, { lane: "poll", patienceMs: PATIENCE_MS });
    if (asked !== member.value || watch?.isOpen) return;
    take(answers, askedAt);
  } catch (thrown) {
    if (asked !== member.value || watch?.isOpen) return;
    if (facility.value) doubtMember();
    return link.set({ state: "down", error: errorOf(thrown) });
  }
  if (!watch && Date.now() - watchedAt > WATCH_AGAIN_MS) {
    watchedAt = Date.now();
    watch = new Watch(QUERIES, take, onWatchEnded);
  }
}

let latest = Promise.resolve();
let isQueued = false;

/** Looks again, after the look that is under way. So answers arrive in order. */
export function refresh() {
  if (!isQueued) {
    isQueued = true;
    latest = latest.then(async () => {
      isQueued = false;
      if (!watch?.isOpen) await poll();
      if (watch?.isOpen) await watch.ask();
    });
  }
  return latest;
}

/**
 * The device's status, from the first view after this moment that has it. Undefined if none comes in time.
 * @type {(id: string, withinMs: number) => Promise<Safety | undefined>}
 */
export async function nextStatusOf(id, withinMs) {
  const since = Date.now();
  refresh();
  while (Date.now() - since < withinMs) {
    const view = facility.value;
    if (view && view.askedAt >= since && view.safety.has(id)) return view.safety.get(id);
    await pause(LOOK_EVERY_MS);
  }
}

function markIfStale() {
  if (Date.now() - heardAt <= STALE_MS) return;
  if (link.value.state === "live") link.set({ state: "stale" });
  watch?.end();
}

async function failOverIfNeeded() {
  const isAnswering = () => link.value.state === "live";
  if (!facility.value || (isAnswering() && facility.value.hasQuorum) || !(await failOver(isAnswering))) return;
  watchedAt = 0;
  watch?.end();
  await refresh();
}

export function watchFacility() {
  repeat(async () => watch?.isOpen || refresh(), POLL_MS);
  repeat(failOverIfNeeded, FAIL_OVER_EVERY_MS);
  setInterval(markIfStale, 500);
  // A browser slows the timers of a hidden tab, and a tablet stops them.
  document.addEventListener("visibilitychange", markIfStale);
}

export const waitsForPerson = (/** @type {Plan} */ plan) => ["awaiting_decision", "awaiting_person", "paused"].includes(plan.state);

export const unsettledIn = (/** @type {View} */ view) => [...view.safety.values()].flatMap((it) => it.unsettled);

/** A plan's unknown outcome is settled by answering the plan, so it is no item of its own in the inbox. */
export const unsettledOutsidePlans = (/** @type {View} */ view) =>
  unsettledIn(view).filter((id) => !view.plans.some((plan) => plan.question?.command_id === id));

export const inboxCount = (/** @type {View} */ view) =>
  view.approvals.length + unsettledOutsidePlans(view).length + view.plans.filter(waitsForPerson).length;
