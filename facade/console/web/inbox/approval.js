import { facilityTime, me } from "../account.js";
import { errorOf } from "../api.js";
import { facility, refresh } from "../facility.js";
import { Choices, Form, Reason } from "../forms.js";
import { html } from "../html.js";
import { announce } from "../notices.js";
import { signed } from "../signing.js";
import { actionOf, capitalised, duration, inBrief, pathOf, unitSign, words } from "../text.js";
import { useLayoutEffect, useRef } from "../vendor/hooks.js";
import { DeviceName, Facts, ModeTag, Table, Time, withCode } from "../widgets.js";
import { ExactInput } from "./input.js";
import { tellOfFailure, tellOfOvertaking } from "./late.js";

const CHOICES = [
  { value: "approve", label: "Approve", style: "primary" },
  { value: "deny", label: "Deny" },
];

/** @type {Record<string, string>} */
const STATES = { approved: "You approved", denied: "You denied", pending: "You gave the first of two approvals" };

const PLAN_RUN = "cap.internal.composition_run.v1";

/**
 * @typedef {{min?: number, max?: number, others?: string[], unit?: string}} Spread
 * @typedef {{step: string, undo?: boolean, device_id: string, capability_id: string, runs: number, values: Record<string, Spread> | null}} GatedStep
 */

/** @param {Spread} spread */
function spanned({ min, max, others = [], unit = "" }) {
  const numbers = min === undefined ? [] : [min === max ? `${min}` : `${min} to ${max}`];
  return `${[...numbers, ...others].join(" or ")} ${unitSign(unit)}`.trim();
}

/** Every gated step of a plan, with all values that it can send. @param {{steps: GatedStep[]}} props */
function GatedSteps({ steps }) {
  const rows = steps.map(({ step, undo, device_id, capability_id, runs, values }) => ({
    cells: [
      `${undo ? "Undo " : ""}${step}`,
      `${actionOf(capability_id)} on ${pathOf(device_id)}`,
      `${runs}`,
      values
        ? Object.entries(values).map(([name, spread]) => html`<p><code>${name}</code> <strong class="exact">${spanned(spread)}</strong></p>`)
        : "Not known yet: it asks each time",
    ],
  }));
  return html`<${Table} columns=${["Step", "Action", "At most", "Values"]} rows=${rows} empty="" />`;
}

/** @param {{approval: Approval}} props */
export function ApprovalItem({ approval }) {
  const { approval_id } = approval;
  const plan = approval.capability_id === PLAN_RUN && /** @type {{name: string, composition_digest: string, steps: GatedStep[]}} */ (approval.input);
  const title = plan ? `Run the plan ${plan.name}` : `${actionOf(approval.capability_id)} on ${pathOf(approval.device_id)}`;
  const given = approval.approved_by.map((it) => it.by);
  const obstacle = approval.refusal && `${capitalised(approval.refusal)}.`;

  // The card goes as soon as another operator decides, so a press that is on its way meets nothing.
  const [card, hasTyped, hasDecided] = [useRef(/** @type {HTMLElement | null} */ (null)), useRef(false), useRef(false)];
  useLayoutEffect(() => () => {
    const isClosed = !facility.value?.approvals.some((it) => it.approval_id === approval_id);
    const isAboutTo = me().isOperator && (hasTyped.current || card.current?.matches(":hover, :focus-within"));
    if (isClosed && isAboutTo && !hasDecided.current) tellOfOvertaking(approval, title);
  }, []);

  /** @param {import("../forms.js").Entries} entries */
  async function decide({ choice, reason }) {
    hasDecided.current = true;
    try {
      const { state } = await signed("x-fabric.approvals.decide", { approval_id, approve: choice === "approve", reason: reason || null });
      announce("good", `${STATES[state]}: ${title}${plan ? "" : `, with ${inBrief(approval.input) || "no input"}`}.`);
    } catch (thrown) {
      hasDecided.current = await tellOfFailure(approval, title, choice === "deny", errorOf(thrown));
      if (!hasDecided.current) throw thrown;
    }
    await refresh();
  }

  return html`
    <article aria-label=${title} ref=${card} onInput=${() => (hasTyped.current = true)}>
      <div>
        <h3>${title}</h3>
        ${plan ? html`<${GatedSteps} steps=${plan.steps} />` : html`<p>${withCode(approval.summary)}</p>`}
        <${Facts} facts=${[
          ["Asked by", html`${approval.principal} at <${Time} at=${approval.requested_at} />`],
          [plan ? "Devices" : "Device", html`${!plan && html`<${DeviceName} id=${approval.device_id} />`} <${ModeTag} mode=${approval.mode} /> <span class="tag">risk ${approval.risk_class}</span>`],
          ["Document", plan && html`<code>${plan.composition_digest}</code>`],
          ["Capability", !plan && html`<code>${approval.capability_id}</code> ${approval.resource && html`on <code>${approval.resource}</code>`}`],
          ["Input", !plan && html`<${ExactInput} deviceId=${approval.device_id} capabilityId=${approval.capability_id} resource=${approval.resource} input=${approval.input} />`],
          ["Hazards", approval.hazards.map(words).join(", ")],
          ["Approvals", approval.approvers > 1 && `${given.length} of ${approval.approvers} ${given.join(", ")}`],
          ["Lapses in", duration(Date.parse(approval.expires_at) - facilityTime())],
        ]} />
      </div>
      ${me().isOperator && html`
        <${Form} label="Decide" onSend=${decide}>
          <p class="aside">${withCode(obstacle || "")}${!obstacle && ((plan && "An approval allows one run of exactly this plan.") || (approval.resource && "An approval allows exactly this input, once."))}</p>
          <${Reason} />
          <${Choices} choices=${obstacle ? CHOICES.slice(1) : CHOICES} />
        <//>`}
    </article>`;
}
