import { useAnswer } from "../asking.js";
import { useFacility } from "../facility.js";
import { Field, Form } from "../forms.js";
import { html } from "../html.js";
import { evidenceLink } from "../route.js";
import { counted, listed, pathOf, words, zone } from "../text.js";
import { useState } from "../vendor/hooks.js";
import { Card, Notice, Problem, withCode } from "../widgets.js";
import { Chain } from "./chain.js";
import { conditionsOf, search } from "./search.js";
import { Receipts } from "./table.js";

const PAGE_RECEIPTS = 50;
const STATUSES = ["completed", "rejected", "failed", "cancelled", "unknown"];

/** @param {{query: URLSearchParams}} props The cursors that led to this page are in the address, so Back returns to it. */
function Results({ query }) {
  const cursors = query.getAll("before").map(Number);
  const { answer: found, error } = useAnswer(async () => search(conditionsOf(query), PAGE_RECEIPTS, cursors.at(-1)), [cursors.at(-1)]);
  /** @param {number[]} trail */
  function turnTo(trail) {
    const next = new URLSearchParams([...[...query].filter(([name]) => name !== "before"), ...trail.map((cursor) => ["before", String(cursor)])]);
    location.hash = `#/evidence?${next}`;
  }
  const pager = html`
    <div class="buttons">
      ${found && html`<span class="aside" role="status">${cursors.length > 0 && `Page ${cursors.length + 1}: `}${counted(found.receipts.length, "receipt")}, newest first</span>`}
      <button class="small" aria-disabled=${!cursors.length} onClick=${() => cursors.length && turnTo(cursors.slice(0, -1))}>Newer</button>
      <button class="small" aria-disabled=${!found?.cursor} onClick=${() => found?.cursor && turnTo([...cursors, found.cursor])}>Older</button>
    </div>`;
  const caveats = [
    ...(found?.receipts.length ? [] : (found?.hints ?? [])).map((hint) => withCode(hint)),
    found?.pending?.length && `The newest receipts of ${listed(found.pending)} may be missing: no answer came from there.`,
    found?.stale && "This member could not catch up with the leader, so the newest receipts may be missing.",
    found?.restricted && "You see only the devices that you may read.",
    found && found.first_seq > 1 && `Receipts before #${found.first_seq} are archived, and were not searched.`,
    found?.cursor && found.receipts.length < PAGE_RECEIPTS && "The search has not reached the start of the record. Older goes on.",
  ];
  return html`
    <${Card} title="Receipts" aside=${pager}>
      ${caveats.filter(Boolean).map((caveat) => html`<${Notice} tone="warn">${caveat}<//>`)}
      ${error ? html`<${Problem} error=${error} />` : html`<${Receipts} receipts=${found?.receipts} />`}
    <//>`;
}

/** @param {{query: URLSearchParams}} props The conditions are in the address, so a search can be shared. */
export function Evidence({ query }) {
  const { devices } = useFacility();
  const [round, setRound] = useState(0);
  const conditions = String([...query].filter(([name]) => name !== "before"));
  /** @param {import("../forms.js").Entries} entries */
  async function submit(entries) {
    const link = evidenceLink(Object.fromEntries(Object.entries(entries).filter(([, text]) => text)));
    if (link === location.hash) setRound(round + 1);
    else location.hash = link;
  }
  /** @type {(name: string, label: string, rest?: object) => unknown} */
  const field = (name, label, rest) => html`<${Field} name=${name} label=${label} defaultValue=${query.get(name) ?? ""} ...${rest} />`;
  return html`
    <h1>Evidence</h1>
    <div class="columns wide">
      <div>
        <${Card} title="Search">
          <${Form} key=${conditions} label="Conditions" onSend=${submit}>
            <div class="fields">
              ${field("device", "Device", { list: "devices", placeholder: "bench/device" })}
              ${field("principal", "Principal")}
              ${field("status", "Status", { options: [["", "Any"], ...STATUSES.map((status) => [status, words(status)])] })}
              ${field("label", "Label", { placeholder: "key=value" })}
              ${field("since", `From (${zone(Date.now())})`, { type: "datetime-local" })}
              ${field("until", `Until (${zone(Date.now())})`, { type: "datetime-local" })}
              ${field("command", "Command id")}
              ${field("capability", "Capability id")}
            </div>
            <datalist id="devices">${["control", ...[...devices.keys()].map(pathOf)].map((path) => html`<option value=${path} />`)}</datalist>
            <div class="buttons"><button class="primary">Search</button><a href="#/evidence">Clear</a></div>
          <//>
        <//>
      </div>
      <div><${Chain} /></div>
    </div>
    <${Results} key="${conditions} ${round}" query=${query} />`;
}
