// The labels under which something was set or measured, and the data of one.

import { call } from "../api.js";
import { useAnswer } from "../asking.js";
import { Dated } from "../evidence/values.js";
import { Field } from "../forms.js";
import { BlindSpots, Freshness } from "../freshness.js";
import { html } from "../html.js";
import { planLink, runLink } from "../route.js";
import { SignOff } from "../signing.js";
import { duration } from "../text.js";
import { useState } from "../vendor/hooks.js";
import { Card, Notice, Problem, Table } from "../widgets.js";
import { RunData } from "./data.js";

const EVERY_MS = 30_000;
const MAX_SHOWN = 200;

/** @param {Api.ListedRun} run */
const rowOf = ({ key, value, plan_name, principal, first_at, last_at, receipts }) => ({
  key: `${key}=${value}`,
  cells: [
    key === "plan"
      ? html`<span><a href=${planLink(value)}>${plan_name ?? value}</a> <span class="tag">plan</span></span>`
      : html`<a class="run-name" href=${runLink(key, value)}>${key}=${value}</a>`,
    principal,
    html`<${Dated} at=${first_at} />`,
    duration(Date.parse(last_at) - Date.parse(first_at)),
    receipts.toLocaleString("en"),
  ],
});

/** @param {{query: URLSearchParams}} props The page of the list, and what was typed, stay in the address. */
export function Runs({ query }) {
  const cursor = query.has("cursor") ? Number(query.get("cursor")) : null;
  const asked = useAnswer(() => call("x-fabric.data.list", { cursor }), [cursor], EVERY_MS);
  const [filter, setFilter] = useState(query.get("filter") ?? "");

  /** @param {Event & {currentTarget: HTMLInputElement}} event */
  function narrow({ currentTarget: { value } }) {
    setFilter(value);
    query.set("filter", value);
    history.replaceState(history.state, "", `#/runs?${query}`);
  }

  const { answer: list, error } = asked;
  const isWanted = (/** @type {Api.ListedRun} */ run) =>
    `${run.key}=${run.value} ${run.plan_name ?? ""} ${run.principal}`.toLowerCase().includes(filter.trim().toLowerCase());
  const runs = list?.runs.filter(isWanted);
  const none = filter || list?.cursor ? "No run on this page matches." : "There is none yet. A run is a plan, or what a script or an agent did under a label.";
  return html`
    <h1>Runs</h1>
    <${BlindSpots} />
    <${Card} title="By label, newest first" aside=${html`<${Freshness} of=${asked} />`}>
      <div class="fields"><${Field} label="Filter" type="search" placeholder="A label or a name" value=${filter} onInput=${narrow} /></div>
      <${Problem} error=${error} />
      ${list?.gaps.map((gap) => html`<${Notice} tone="warn">${gap}.<//>`)}
      ${(list || !error) && html`<${Table} columns=${["Run", "By", "Began", "Lasted", "Receipts"]} rows=${runs?.slice(0, MAX_SHOWN).map(rowOf)} empty=${none} />`}
      ${runs && runs.length > MAX_SHOWN && html`<p class="aside">These are the newest ${MAX_SHOWN} of ${runs.length}. The filter finds the others.</p>`}
      ${list?.cursor && html`<p><a href="#/runs?${new URLSearchParams({ filter, cursor: String(list.cursor) })}">Older runs</a></p>`}
    <//>`;
}

/** @param {{query: URLSearchParams}} props */
export function RunPage({ query }) {
  const label = query.get("label") ?? "";
  const [key, ...value] = label.split("=");
  const run = { labels: { [key]: value.join("=") } };
  return html`
    <h1>${label}</h1>
    <${RunData} key=${label} run=${run} name=${label.replace(/[^\p{L}\p{N}]+/gu, "-")} />
    <${SignOff} run=${run} />`;
}
