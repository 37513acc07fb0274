// Verifying and exporting a whole chain.

import { me } from "../account.js";
import { call, callVerbatim, failure } from "../api.js";
import { MAX_FILE_BYTES, download } from "../download.js";
import { useFacility } from "../facility.js";
import { Choices, Field, Form } from "../forms.js";
import { html } from "../html.js";
import { clock, counted, listed } from "../text.js";
import { useState } from "../vendor/hooks.js";
import { Card, Notice } from "../widgets.js";

/** @typedef {import("../html.js").Content} Content */

/** The member gives up on verifying after 45 s. */
const PATIENCE = { patienceMs: 70_000 };

/** @type {(device_id: string | null) => Promise<Content>} */
async function verify(device_id) {
  /** @type {{valid: boolean, checked: number, head_digest: string, errors: {seq: number | null, detail: string}[], "x-fabric"?: {gaps: string[]}}} */
  const { valid, checked, head_digest, errors, "x-fabric": found } = await call("mhs.evidence.verify", { device_id }, PATIENCE);
  if (!valid) {
    return html`<${Notice} tone="bad"><strong>The chain does not verify.</strong>
      ${errors.map(({ seq, detail }) => html`<p>${seq !== null && `#${seq}: `}${detail}</p>`)}<//>`;
  }
  const gaps = found?.gaps ?? [];
  return html`<${Notice} tone=${gaps.length ? "warn" : "good"}>
    ${gaps.length > 0 && html`<p><strong>This is not the whole record.</strong> ${gaps.join(". ")}.</p>`}
    <p><strong>${counted(checked, "receipt")} verified</strong> at ${clock(Date.now())}, up to <code title=${head_digest}>${head_digest.slice(0, 23)}…</code></p>
    <p class="aside">That is ${me().member}'s word about its own record. To trust no member, verify an export offline.</p>
  <//>`;
}

/**
 * Saves the file that `labfabric evidence export` writes: whole, or not at all.
 * @type {(device_id: string | null, name: string, onProgress: (count: number) => void) => Promise<Content>}
 */
async function exportChain(device_id, name, onProgress) {
  const [lines, pending] = [/** @type {Blob[]} */ ([]), /** @type {Set<string>} */ (new Set())];
  let [since_receipt, count, bytes] = [/** @type {string | undefined} */ (undefined), 0, 0];
  while (bytes <= MAX_FILE_BYTES) {
    /** @type {{result: Page, text: string}} */
    const { result: page, text } = await callVerbatim("mhs.evidence.export", { device_id, since_receipt, sign: true }, PATIENCE);
    lines.push(new Blob([text, "\n"]));
    page["x-fabric"].pending.forEach((bench) => pending.add(bench));
    [since_receipt, count, bytes] = [page.receipts.at(-1)?.receipt_id, count + page.receipts.length, bytes + text.length];
    onProgress(count);
    if (page["x-fabric"].more) continue;
    download(name, "application/jsonl", lines);
    return html`<${Notice} tone=${pending.size ? "warn" : "good"}>
      <p><strong>${counted(count, "receipt")} exported.</strong> ${pending.size > 0 && `The newest of ${listed([...pending])} may be missing.`}</p>
      <p class="aside">Check it with <code>labfabric evidence verify ${name} --trust ca.pem</code></p>
    <//>`;
  }
  throw failure("the record is over 256 MiB, so nothing was saved", "Use `labfabric evidence export`.");
}

export function Chain() {
  const benches = useFacility().cluster.benches.filter((bench) => bench.devices.length);
  const [report, setReport] = useState(/** @type {Content} */ (null));
  const busy = (/** @type {string} */ text) => setReport(html`<${Notice} tone="note">${text}<//>`);

  /** @param {import("../forms.js").Entries} entries */
  async function submit({ chain, choice }) {
    const device_id = benches.find((bench) => bench.name === chain)?.devices[0] ?? null;
    const name = `${[me().facility, chain, "evidence"].filter(Boolean).join("-")}.jsonl`;
    busy(choice === "verify" ? "Verifying…" : "Exporting…");
    try {
      setReport(await (choice === "verify" ? verify(device_id) : exportChain(device_id, name, (count) => busy(`${counted(count, "receipt")} so far…`))));
    } catch (thrown) {
      setReport(null);
      throw thrown;
    }
  }

  return html`
    <${Card} title="Verify and export">
      <${Form} label="A whole chain" onSend=${submit}>
        <${Field} name="chain" label="Chain" hint="Always the whole chain, whatever the search." onChange=${() => setReport(null)}
          options=${[["", "The facility's"], ...benches.map(({ name }) => [name, `Bench ${name}'s`])]} />
        <${Choices} choices=${[{ value: "verify", label: "Verify" }, { value: "export", label: "Export" }]} />
        ${report}
      <//>
    <//>`;
}
