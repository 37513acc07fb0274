// All that a plot of history shows: a field's samples and gaps, its limits, and what happened to its device.

import { facilityTime } from "../account.js";
import { call, errorOf } from "../api.js";
import { ALARM_CLASS, isFacilitys } from "../evidence/gist.js";
import { deviceIdOf, search } from "../evidence/search.js";
import { POINTS } from "./view.js";

const DEFAULT_PERIOD_MS = 5000;
/** A time without samples is a gap once it has lasted this many periods. */
const GAP_PERIODS = 3;
const MAX_EVENTS = 300;
const READS = ["x-cap.labfabric.read.v1", "cap.sensing.read.v1"];
const SWITCHES_OFF = ["x-cap.labfabric.safe_state.v1", "cap.internal.safety_estop.v1"];

/**
 * @typedef {import("./view.js").Source} Source
 * @typedef {import("./view.js").Times} Times
 * @typedef {{from: number, to: number}} Stretch In seconds, as are all times of a plot.
 * @typedef {[times: number[], low: (number | null)[], high: (number | null)[], mean: (number | null)[]]} Columns
 * @typedef {{value: number, name: string, isAlarm: boolean}} Level
 * @typedef {Source & {unit?: string, isFlag: boolean, columns: Columns, gaps: Stretch[], levels: Level[], remarks: string[]}} Series
 * @typedef {{commands: Receipt[], alarms: Receipt[], isWhole: boolean}} Events Newest first.
 */

/** @type {(device: Manifest, resource: string, field: string) => number} 0 if it has no history. */
export function periodOf({ "x-fabric": { sampling = {} } }, resource, field) {
  if (sampling.exempt?.[resource]?.includes(field)) return 0;
  return sampling.periods_ms?.[resource]?.[field] ?? sampling.period_ms ?? DEFAULT_PERIOD_MS;
}

/**
 * The line is broken wherever a read failed or samples are missing.
 * @type {(buckets: Api.Bucket[], times: Times, periodMs: number) => {columns: Columns, gaps: Stretch[]}}
 */
function traced(buckets, { since, until }, periodMs) {
  const bucketMs = Math.ceil((until - since) / POINTS);
  /** @type {{columns: Columns, gaps: Stretch[]}} */
  const { columns, gaps } = { columns: [[], [], [], []], gaps: [] };
  /** @type {(at: number, ...values: (number | null)[]) => void} */
  const point = (at, ...values) => columns.forEach((column, place) => column.push(place ? /** @type {number} */ (values[place - 1]) : at / 1000));
  /** @type {(from: number, to: number) => void} */
  function gap(from, to) {
    const last = gaps.at(-1);
    if (last && last.to >= from / 1000) last.to = to / 1000;
    else gaps.push({ from: from / 1000, to: to / 1000 });
  }
  // A read that fails is dated when it was given up, so its gap runs from the last good sample to the next.
  let [knownUntil, hasFailed] = [/** @type {number | null} */ (null), false];
  /** @param {number} at */
  function breakUntil(at) {
    if (knownUntil === null || at <= knownUntil || !(hasFailed || at - knownUntil > GAP_PERIODS * periodMs)) return;
    gap(knownUntil, at);
    point(knownUntil, null, null, null);
  }
  for (const bucket of buckets) {
    const begin = Date.parse(bucket.at);
    hasFailed ||= bucket.gaps > 0;
    knownUntil ??= begin;
    if (!bucket.count) continue;
    breakUntil(begin);
    if (bucket.gaps) gap(begin, begin + bucketMs);
    point(begin + bucketMs / 2, bucket.min, bucket.max, bucket.mean);
    [knownUntil, hasFailed] = [begin + bucketMs, false];
  }
  breakUntil(Math.min(until, facilityTime()));
  return { columns, gaps };
}

/** Today's limits on what may be set, and those of the field's alarms. @type {(source: Source, device: Manifest | undefined, alarms: Api.AlarmStatus[]) => Level[]} */
function levelsOf({ path, resource, field }, device, alarms) {
  const limits = (device?.capabilities ?? []).filter((it) => it.resource === resource).flatMap((binding) => {
    const all = Object.entries(binding["x-mhs-effective-limits"]?.limits ?? {});
    return all.filter(([input]) => (binding["x-fabric"].readback?.[input]?.state_field ?? input) === field).flatMap(([, limit]) => limit);
  });
  const rules = alarms.flatMap(({ device_id, rule }) =>
    device_id === deviceIdOf(path) && rule?.field === field && (rule.resource ?? resource) === resource ? [rule] : [],
  );
  /** @type {(bounds: {min?: unknown, max?: unknown}, name: string, isAlarm: boolean) => Level[]} */
  const both = ({ min, max }, name, isAlarm) => [max, min].filter((it) => typeof it === "number").map((value) => ({ value, name, isAlarm }));
  const levels = [...rules.flatMap((rule) => both(rule, `alarm ${rule.id}`, true)), ...limits.flatMap((limit) => both(limit, "limit", false))];
  return levels.filter((level, place) => place === levels.findIndex((it) => it.value === level.value && it.name === level.name));
}

/** @type {(source: Source, times: Times, device: Manifest | undefined, alarms: Api.AlarmStatus[]) => Promise<Series>} */
async function loadSeries(source, times, device, alarms) {
  const { path, resource, field } = source;
  const schema = device?.resources.find((it) => it.resource_id === resource)?.state_schema.properties?.[field];
  const query = { device_id: deviceIdOf(path), resource, field, points: POINTS, ...asConditions(times) };
  /** @type {Partial<Api.History>} One field's trouble must not hide the others. */
  const history = await call("x-fabric.history.query", query).catch((thrown) => ({ incomplete: [errorOf(thrown).message] }));
  return {
    ...source,
    ...traced(history.buckets ?? [], times, (device && periodOf(device, resource, field)) || DEFAULT_PERIOD_MS),
    unit: history.unit ?? schema?.["x-mhs-unit"],
    isFlag: [schema?.type].flat().includes("boolean"),
    levels: levelsOf(source, device, alarms),
    remarks: history.incomplete ?? [],
  };
}

/** @param {Times} times */
const asConditions = ({ since, until }) => ({ since: new Date(since).toISOString(), until: new Date(until).toISOString() });

/** @type {(path: string, times: Times) => Promise<Events>} */
async function loadEvents(path, times) {
  const conditions = { device_id: deviceIdOf(path), ...asConditions(times) };
  // Alarms are searched for apart, so that many commands cannot crowd them out.
  const found = await Promise.all([search(conditions, MAX_EVENTS), search({ ...conditions, capability_id: ALARM_CLASS }, MAX_EVENTS)]);
  const hasActed = (/** @type {Receipt} */ it) =>
    it.status !== "rejected" && !it["x-vendor"].reconciles && (isFacilitys(it) ? SWITCHES_OFF.includes(it.capability_id) : !READS.includes(it.capability_id));
  return {
    commands: found[0].receipts.filter(hasActed),
    alarms: found[1].receipts.filter((it) => ["raised", "cleared"].includes(it["x-vendor"].fabric.input.event)),
    isWhole: found.every((it) => !it.cursor && !it.stale && !it.pending.length),
  };
}

/**
 * @typedef {{times: Times, series: Series[], events: Map<string, Events>}} Loaded `events` is by the device's path.
 * @type {(sources: Source[], times: Times, describe: (path: string) => Promise<Manifest | undefined>) => Promise<Loaded>}
 */
export async function load(sources, times, describe) {
  const paths = [...new Set(sources.map((it) => it.path))];
  const { alarms } = await call("x-fabric.alarms.list");
  const [series, events] = await Promise.all([
    Promise.all(sources.map(async (it) => loadSeries(it, times, await describe(it.path), alarms))),
    Promise.all(paths.map((path) => loadEvents(path, times))),
  ]);
  return { times, series, events: new Map(paths.map((path, place) => [path, events[place]])) };
}
