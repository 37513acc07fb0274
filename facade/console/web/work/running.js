// All work that is under way, with the means to cancel it.

import { call } from "../api.js";
import { useAnswer } from "../asking.js";
import { bindingOf } from "../evidence/values.js";
import { refresh, useFacility, useIsLive } from "../facility.js";
import { Confirm } from "../forms.js";
import { html } from "../html.js";
import { announce } from "../notices.js";
import { CANCEL_WARNING } from "../plans/steering.js";
import { planLink, receiptLink } from "../route.js";
import { actionOf, inBrief, pathOf, words } from "../text.js";
import { Badge, Card, DeviceName } from "../widgets.js";
import { cancel, endOf } from "./operations.js";
import { ProgressBar, extentOf, useProgress } from "./progress.js";

/** @type {(what: string, receipt: Receipt, binding?: Binding) => void} */
function announceEnd(what, receipt, binding) {
  const record = html`<a href=${receiptLink(receipt)}>Receipt</a>`;
  if (receipt.status === "completed") return void announce("warn", html`<strong>${what} completed</strong> before it could be cancelled. ${record}`);
  const isSafe = receipt.cancellation?.safe_state_achieved;
  const ending = receipt.status === "cancelled" ? "was cancelled" : `ended as ${receipt.status}`;
  announce(isSafe ? "unknown" : "bad", html`<strong>${what} ${ending}${isSafe ? "" : ", and had not confirmed its stop"}.</strong> ${extentOf(receipt, binding)} ${record}`);
}

/** @param {{work: Running & {device_id: string}}} props */
function Operation({ work }) {
  const { device_id, capability_id } = work;
  /** @type {{answer?: Manifest}} For its title and its units. */
  const { answer: device } = useAnswer(() => call("mhs.devices.get", { device_id, include_state: false }), [device_id]);
  const binding = bindingOf(device, capability_id);
  const { tone, word, detail, operation } = useProgress(device_id, work.command_id);
  const title = binding?.title ?? actionOf(capability_id);
  const what = `${title} on ${pathOf(device_id)}`;

  async function onConfirm(/** @type {string | null} */ reason) {
    const receipt = await cancel(device_id, work.operation_id, reason);
    endOf(receipt).then((ended) => announceEnd(what, ended, binding));
  }
  const warning = `The device goes to its safe state. What was done stays done.${work.plan_id ? " Its plan loses this step." : ""}`;
  return html`
    <li aria-label=${what}>
      <div>
        <p><${DeviceName} id=${device_id} /> <strong>${title}</strong> ${inBrief(work.input, binding?.input_schema)}</p>
        <p class="aside">
          <${Badge} tone=${tone}>${word}<//> ${work.plan_id && html`<a href=${planLink(work.plan_id)}>A plan</a> of `}${work.principal}
          ${" "}· ${detail} <${ProgressBar} operation=${operation} />
        </p>
      </div>
      ${operation?.cancellable && html`<${Confirm} verb="Cancel" subject=${what} warning=${warning} keep="Let it run" onConfirm=${onConfirm} />`}
    </li>`;
}

/** @param {{plan: Plan}} props */
function PlanRun({ plan }) {
  const [{ plan_id, name, state }, isLive] = [plan, useIsLive()];
  const onConfirm = (/** @type {string | null} */ reason) => call("x-fabric.plans.cancel", { plan_id, reason }).finally(refresh);
  return html`
    <li aria-label="Plan ${name}">
      <div>
        <p>Plan <a href=${planLink(plan_id)}><strong>${name}</strong></a></p>
        <p class="aside"><${Badge} tone=${isLive ? "note" : "unknown"}>${isLive ? words(state) : "Not known"}<//> ${plan.principal} · ${plan.steps_done} of ${plan.steps_total} steps</p>
      </div>
      <${Confirm} verb="Cancel" subject="the plan ${name}" warning=${CANCEL_WARNING} keep="Let it run" onConfirm=${onConfirm} />
    </li>`;
}

/** @param {{device_id?: string, except?: (string | undefined)[]}} props `except` are commands that are shown elsewhere. */
export function RunningWork({ device_id: only, except = [] }) {
  const view = useFacility();
  const unheard = [...view.lost].flatMap(([device_id, { status }]) => (status.running ?? []).map((it) => ({ ...it, device_id })));
  const operations = [...unheard, ...view.running].filter((it) => (!only || it.device_id === only) && !except.includes(it.command_id));
  const plans = view.plans.filter((plan) => !plan.ended_at && (!only || plan.device_ids.includes(only)));
  if (!operations.length && !plans.length) return null;
  return html`
    <${Card} title="Running work">
      <ul class="rows">
        ${operations.map((work) => html`<${Operation} key=${work.command_id} work=${work} />`)}
        ${plans.map((plan) => html`<${PlanRun} key=${plan.plan_id} plan=${plan} />`)}
      </ul>
    <//>`;
}
