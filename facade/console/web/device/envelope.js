// What the bench enforces for a device, and what its simulation leaves out.

import { html } from "../html.js";
import { quantity, words } from "../text.js";
import { Badge, Card, Facts, Table } from "../widgets.js";
import { titleOf } from "./controls.js";
import { rangeOf } from "./fields.js";

/** @type {Record<string, string>} */
const WINDOWS = { session: "a session", rolling_1h: "any hour", rolling_24h: "any 24 hours", rolling_7d: "any 7 days" };

/**
 * @type {(binding: Binding, status?: Safety) => [field: string, rule: string, note?: string][]}
 */
function rulesOf(binding, status) {
  const [effective, guards] = [binding["x-mhs-effective-limits"], binding["x-fabric"]];
  const unitOf = (/** @type {string} */ name) => binding.input_schema?.properties?.[name]?.["x-mhs-unit"];
  /** @type {ReturnType<typeof rulesOf>} */
  const rules = [];
  for (const [path, limits] of Object.entries(effective?.limits ?? {})) {
    for (const limit of [limits].flat()) rules.push([path, rangeOf(limit), limit.reason ?? words(limit.source ?? "")]);
  }
  for (const [path, { max_change, per_ms }] of Object.entries(guards?.slew ?? {})) {
    rules.push([path, `changes by at most ${quantity(max_change, unitOf(path))} in ${per_ms} ms`]);
  }
  for (const { path, window, limit, unit } of effective?.cumulative ?? []) {
    const budget = status?.cumulative.find((it) => it.capability_id === binding.capability_id && it.path === path && it.window === window);
    const used = budget && window !== "session" ? `${quantity(Number(budget.used.toPrecision(7)), unit)} used` : undefined;
    rules.push([path, `at most ${quantity(limit, unit)} in ${WINDOWS[window]}`, used]);
  }
  for (const { when_set, max_calls, per_ms } of guards?.rates ?? []) rules.push([when_set ?? "any", `at most ${max_calls} calls in ${per_ms} ms`]);
  for (const { when_set, description } of guards?.preconditions ?? []) rules.push([when_set ?? "any", `only if ${description}`]);
  for (const path of effective?.operator_required ?? []) rules.push([path, "refused until site limits bound it"]);
  for (const path of effective?.unlimited ?? []) rules.push([path, "no limit"]);
  return rules;
}

/** @typedef {{device: Manifest, status?: Safety}} Props */

/** @param {Props} props */
export function Limits({ device, status }) {
  const rows = device.capabilities.flatMap((binding) =>
    rulesOf(binding, status).map(([field, rule, note], index) => ({
      cells: [index === 0 && titleOf(device, binding), html`<code>${field}</code>`, html`${rule}${note && html`<p class="aside">${note}</p>`}`],
    })),
  );
  const narrowed = device.capabilities.flatMap((binding) => binding["x-mhs-effective-limits"]?.narrowed ?? []);
  return html`
    <${Card} title="Effective limits">
      <${Table} columns=${["Action", "Field", "Rule"]} rows=${rows} empty="It has no input to limit." />
      ${narrowed.map((change) => html`<p class="aside">Site limits: ${change}</p>`)}
    <//>`;
}

/** @param {Props} props */
export function Safeguards({ device: { safety, profile }, status }) {
  const interlocks = (safety.interlocks ?? []).map(({ id, description }) => {
    const state = status?.interlocks.find((it) => it.id === id)?.state ?? "unknown";
    return html`<p><code>${id}</code> <${Badge} tone=${state === "closed" ? "good" : "warn"}>${words(state)}<//></p><p class="aside">${description}</p>`;
  });
  const notes = profile.operating_notes ?? [];
  return html`
    <${Card} title="Safeguards">
      <${Facts} facts=${[
        ["Interlocks", interlocks.length ? interlocks : "None"],
        ["Safe state", `Defined as “${safety.safe_state.description}”`],
        ["Physical stop", safety.estop.physical_ref],
        ["Notes", notes.length > 0 && notes.map((note) => html`<p>${note}</p>`)],
      ]} />
    <//>`;
}

/** @param {Props} props */
export const Fidelity = ({ device: { fidelity } }) => fidelity && html`
  <${Card} title="Fidelity gaps" aside=${html`<span class="aside">Level ${fidelity.fidelity_level} · ${fidelity.engine}</span>`}>
    <ul class="plain">${fidelity.gaps.map((gap) => html`<li>${gap}</li>`)}</ul>
  <//>`;
