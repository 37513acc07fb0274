// One receipt, and its place in the two chains.

import { call, failure } from "../api.js";
import { useAnswer } from "../asking.js";
import { html } from "../html.js";
import { evidenceLink, planLink, receiptLink } from "../route.js";
import { quantity, words } from "../text.js";
import { Card, DeviceName, Explanation, Facts, ModeTag, Notice, Status, Unloaded, toneOf } from "../widgets.js";
import { gistOf, interventionsIn, isFacilitys } from "./gist.js";
import { decisions, search } from "./search.js";
import { Receipts } from "./table.js";
import { Dated, Values, outputUnits } from "./values.js";

/** A command has one outcome, but may have been refused many times. */
const MAX_OF_COMMAND = 200;
/** An approval and its receipt are dated by two clocks. */
const CLOCK_SLACK_MS = 60_000;
const PLAN_RUN = "cap.internal.composition_run.v1";

/** @type {Record<string, string>} */
const VERIFICATIONS = {
  verified: "Read back from the instrument",
  mismatch: "The instrument's reading disagreed",
  unverifiable: "Acknowledged, but not read back",
  attested: "Attested by an operator",
};

const code = (/** @type {string | undefined} */ text) => text && html`<code>${text}</code>`;

/** The page of the bench's chain that follows a receipt starts from that receipt's link. */
async function benchLink(/** @type {Receipt} */ { device_id, receipt_id }) {
  /** @type {Page} */
  const page = await call("mhs.evidence.export", { device_id, since_receipt: receipt_id, limit: 1 });
  const nextSeq = page.truncation?.first_retained_seq ?? 1;
  return { seq: nextSeq - 1, digest: page.receipts[0]?.evidence?.prev_digest ?? page.head_digest };
}

/** @param {{receipt: Receipt, bench: string}} props */
function BenchPlace({ receipt, bench }) {
  const { answer, error } = useAnswer(() => benchLink(receipt), []);
  return html`
    <h3>Bench ${bench}'s chain</h3>
    ${answer && html`<${Facts} facts=${[["Number", `#${answer.seq}`], ["Digest", code(answer.digest)]]} />`}
    ${error ? html`<${Explanation} error=${error} />` : !answer && html`<p class="aside">Loading…</p>`}`;
}

/** An approval's reason is in the receipt of that decision. @param {import("./gist.js").Intervention} intervention */
async function approvalReason({ by, at, receiptId }) {
  if (!receiptId) return undefined;
  const [since, until] = [-CLOCK_SLACK_MS, CLOCK_SLACK_MS].map((ms) => new Date(Date.parse(at) + ms).toISOString());
  const found = await decisions({ principal: by, since, until });
  return found.find((it) => it.receipt_id === receiptId)?.["x-vendor"].fabric.input.reason;
}

/** @param {{intervention: import("./gist.js").Intervention}} props */
function ByWhom({ intervention }) {
  const { answer: reason = intervention.reason } = useAnswer(() => approvalReason(intervention), []);
  return html`<p>${intervention.by} at <${Dated} at=${intervention.at} /></p>${reason && html`<p>${quantity(reason)}</p>`}`;
}

/** @param {{receipt: Receipt}} props */
function Account({ receipt }) {
  const { fabric, reconciles } = receipt["x-vendor"];
  const { cancellation, ended_at, output } = receipt;
  const labels = Object.entries(fabric.labels ?? {}).map(([key, value]) => `${key}=${value}`);
  const took = ended_at && !reconciles && `${(Date.parse(ended_at) - Date.parse(receipt.accepted_at)).toLocaleString("en")} ms`;
  const { subject, reason } = gistOf(receipt);
  const isAct = isFacilitys(receipt);
  const interventions = interventionsIn(receipt).map((it) => [`${it.verb} by`, html`<${ByWhom} intervention=${it} />`]);
  return html`<${Facts} facts=${[
    ["Device", html`<${DeviceName} id=${receipt.device_id} /> <${ModeTag} mode=${receipt.mode} />`],
    ["Capability", code(receipt.capability_id)],
    [reconciles ? "Sent by" : "Principal", receipt.principal?.id],
    ["Accepted", html`<${Dated} at=${receipt.accepted_at} /> ${fabric.clock_unsynchronised && "(the bench's clock was not synchronised)"}`],
    ["Took", took],
    ...interventions,
    ["Safe state", cancellation && (cancellation.safe_state_achieved ? "Reached" : html`<strong>NOT confirmed</strong>`)],
    ["Progress", receipt.status !== "completed" && receipt.progress?.percent != null && `${Math.round(receipt.progress.percent)}%`],
    ["About", isAct && subject],
    ["Reason", reason],
    ["Input", !isAct && html`<${Values} values=${fabric.input} units=${fabric.units?.input} />`],
    ["Output", output && Object.keys(output).length > 0 && receipt.capability_id !== PLAN_RUN && html`<${Values} values=${output} units=${outputUnits(receipt)} />`],
    ["Plan", fabric.step && html`<a href=${planLink(fabric.step.plan_id)}>${fabric.step.undo ? "The undo of its" : "Its"} step ${fabric.step.path}</a>`],
    ["Effect", fabric.verification && (VERIFICATIONS[fabric.verification] ?? words(fabric.verification))],
    ["Labels", labels.length > 0 && labels.map((label) => html`<a class="tag label" href=${evidenceLink({ label })}>${label}</a>`)],
    ["Settles", reconciles && html`<a href=${receiptLink({ ...receipt, ...reconciles })}>An unknown outcome</a>`],
    ["Command id", code(receipt.command_id)],
    ["Receipt id", code(receipt.receipt_id)],
    ["Trace id", code(fabric.trace_id)],
  ]} />`;
}

/** @param {{rest: string}} props `rest` is the command's id, a slash and the receipt's id. */
export function ReceiptPage({ rest }) {
  const [command_id, receiptId] = rest.split("/");
  const { answer, error } = useAnswer(async () => {
    const { receipts } = await search({ command_id }, MAX_OF_COMMAND);
    const receipt = receipts.find((it) => it.receipt_id === receiptId);
    if (receipt) return { receipt, others: receipts.filter((it) => it !== receipt) };
    throw failure("the record has no such receipt that you may read", "It may be archived, or its bench may not have shipped it yet.");
  }, []);
  if (!answer) return html`<${Unloaded} title="Receipt" error=${error} />`;

  const { receipt, others } = answer;
  const settlement = others.find((it) => it["x-vendor"].reconciles?.receipt_id === receiptId);
  const [link, bench] = [receipt.evidence, receipt["x-vendor"]?.fabric?.bench];
  return html`
    <div class="heading"><h1>Receipt #${link?.seq}: ${gistOf(receipt).title}</h1><${Status} status=${receipt.status} /></div>
    ${receipt["x-vendor"].reconciles && html`<${Notice} tone="note">This is no second command. It settles the unknown outcome of the one that was sent.<//>`}
    ${settlement && html`<${Notice} tone="note">This outcome has since been <a href=${receiptLink(settlement)}>settled as ${settlement.status}</a>.<//>`}
    ${receipt.error && !settlement && html`<${Notice} tone=${toneOf(receipt.status)}><${Explanation} error=${receipt.error} /><//>`}
    <div class="columns">
      <div><${Card} title="What happened"><${Account} receipt=${receipt} /><//></div>
      <div>
        <${Card} title="Place in the chains">
          <h3>The facility's chain</h3>
          <${Facts} facts=${[["Number", `#${link?.seq}`], ["Digest", code(link?.digest)], ["Follows", code(link?.prev_digest)]]} />
          ${bench
            ? html`<${BenchPlace} receipt=${receipt} bench=${bench} />`
            : html`<p class="aside">The cluster's own acts stand in no bench's chain.</p>`}
        <//>
      </div>
    </div>
    ${others.length > 0 && html`<${Card} title="Other receipts of this command"><${Receipts} receipts=${others} /><//>`}
    <details class="card"><summary>As JSON</summary><pre>${JSON.stringify(receipt, null, 2)}</pre></details>`;
}
