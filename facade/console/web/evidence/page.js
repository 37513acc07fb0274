import { useAnswer } from "../asking.js";
import { useFacility } from "../facility.js";
import { Field, Form } from "../forms.js";
import { html } from "../html.js";
import { evidenceLink } from "../route.js";
import { counted, listed, pathOf, words } from "../text.js";
import { useState } from "../vendor/hooks.js";
import { Card, Notice, Problem } from "../widgets.js";
import { Chain } from "./chain.js";
import { conditionsOf, search } from "./search.js";
import { Receipts } from "./table.js";

const PAGE_RECEIPTS = 50;
const STATUSES = ["completed", "rejected", "failed", "cancelled", "unknown"];

/** @param {{query: URLSearchParams}} props */
function Results({ query }) {
  const [cursors, setCursors] = useState(/** @type {(number | null)[]} */ ([null]));
  const cursor = cursors.at(-1);
  const { answer, error } = useAnswer(async () => ({ ...(await search(conditionsOf(query), PAGE_RECEIPTS, cursor)), from: cursor }), [cursor]);
  const found = answer?.from === cursor ? answer : undefined;
  const pager = html`
    <div class="buttons">
      ${found && html`<span class="aside" role="status">${counted(found.receipts.length, "receipt")}, newest first</span>`}
      <button class="small" aria-disabled=${cursors.length === 1} onClick=${() => cursors.length > 1 && setCursors(cursors.slice(0, -1))}>Newer</button>
      <button class="small" aria-disabled=${!found?.cursor} onClick=${() => found?.cursor && setCursors([...cursors, found.cursor])}>Older</button>
    </div>`;
  const caveats = [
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
          <${Form} key=${String(query)} label="Conditions" onSend=${submit}>
            <div class="fields">
              ${field("device", "Device", { list: "devices", placeholder: "bench/device" })}
              ${field("principal", "Principal")}
              ${field("status", "Status", { options: [["", "Any"], ...STATUSES.map((status) => [status, words(status)])] })}
              ${field("label", "Label", { placeholder: "key=value" })}
              ${field("since", "From", { type: "datetime-local" })}
              ${field("until", "Until", { type: "datetime-local" })}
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
    <${Results} key="${query} ${round}" query=${query} />`;
}
