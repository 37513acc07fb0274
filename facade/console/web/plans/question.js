// What a plan asks of an operator. The member says what each answer would do.

import { me } from "../account.js";
import { call, errorOf } from "../api.js";
import { useAnswer } from "../asking.js";
import { Values, inLine, outputUnits } from "../evidence/values.js";
import { refresh } from "../facility.js";
import { Choices, Field, Form, Reason } from "../forms.js";
import { html } from "../html.js";
import { SettleByReading } from "../inbox/outcome.js";
import { announce } from "../notices.js";
import { actionOf, pathOf } from "../text.js";
import { DeviceName, Facts, Notice, withCode } from "../widgets.js";

/** @typedef {import("../forms.js").Entries} Entries */

/** @type {Record<Api.PlanDecision, string>} */
const LABELS = { continue: "Continue", retry: "Retry", skip: "Skip", compensate: "Undo", halt: "Halt" };
const UNDO_LABELS = { ...LABELS, retry: "Send the undo", skip: "Leave it" };

/**
 * If somebody else has answered first, the form is gone before it could show the refusal.
 * @type {(plan: Plan, sending: Promise<unknown>, onDone?: () => void) => Promise<void>}
 */
async function deliver(plan, sending, onDone) {
  try {
    await sending;
    onDone?.();
  } catch (thrown) {
    if (errorOf(thrown).details?.reason !== "not_asked") throw thrown;
    announce("warn", `Your answer to the plan ${plan.name} did not count: the plan had already gone on, or ended.`);
  }
  await refresh();
}

/** @type {(question: Api.PlanQuestion, attempt?: Api.StepView) => string} */
function headline({ step, kind, undo, finding }, attempt) {
  const what = `${undo ? "the undo of " : ""}the step ${step}`;
  if (attempt?.error?.details?.reason === "step_incomplete") return `Should ${what} be sent?`;
  if (kind === "unknown" && !finding) return `Nobody knows whether ${what} took effect.`;
  return `T${what.slice(1)} ${finding?.status === "completed" ? "took effect" : "did not complete"}.`;
}

/** @param {{answer: Api.PlanAnswer, label: string}} props */
const Answer = ({ answer: { decision, effect, sends = [] }, label }) => html`
  <button name="choice" value=${decision} aria-description=${effect}>${label}</button>
  <div>
    <p>${withCode(effect)}</p>
    ${sends.map((it) => html`<p class="aside">${actionOf(it.capability_id)} on ${pathOf(it.device_id)}: ${inLine(it.input, it.units)}</p>`)}
  </div>`;

/** What the instrument reported of a step that did not complete. @param {{step: Api.StepView}} props */
function PartDone({ step: { device_id = "", command_id = "" } }) {
  const { answer: receipt, error } = useAnswer(() => call("x-fabric.commands.get", { device_id, command_id }), [command_id]);
  if (!receipt) return error ? "Not known: its bench cannot be asked." : "Loading…";
  if (!Object.keys(receipt.output ?? {}).length) return "The instrument did not say.";
  return html`<${Values} values=${receipt.output} units=${outputUnits(receipt)} />`;
}

/** @param {{plan: Plan, onDone?: () => void}} props */
export function Question({ plan, onDone }) {
  const question = /** @type {Api.PlanQuestion} */ (plan.question);
  const { number, step, kind, undo, command, command_id, finding, answers = [] } = question;
  const attempt = plan.steps?.findLast((it) => it.name === step && it.undo === undo && it.state !== "pending");
  const own = plan.steps?.findLast((it) => it.name === step && !it.undo);
  const isCutShort = own?.command_id && ["cancelled", "failed"].includes(own.state);
  const isOpen = kind === "unknown" && !finding;
  const title = headline(question, attempt);

  /** @param {Entries} entries */
  function decide({ choice, reason }) {
    const decision = /** @type {Api.PlanDecision} */ (choice);
    return deliver(plan, call("x-fabric.plans.decide", { plan_id: plan.plan_id, question: number, decision, reason }), onDone);
  }

  const mayOvershoot = attempt?.error?.details?.reason === "step_incomplete";
  const cause = mayOvershoot
    ? "The step may have acted only in part, and its undo counts on the whole. It could take back more than was given, so look at the device first."
    : (finding ?? attempt?.error)?.message;
  return html`
    <div class="question">
      <div>
        <${Notice} tone="warn"><p><strong>${title}</strong></p><p>${withCode(cause)}</p><//>
        ${command && html`<${Facts} facts=${[
          ["Done so far", isCutShort && html`<${PartDone} step=${own} />`],
          [undo ? "The undo" : "The step", html`${actionOf(command.capability_id)} on <${DeviceName} id=${command.device_id} />`],
          ["Input", html`<${Values} values=${command.input} units=${command.units} />`],
        ]} />`}
        ${isOpen && command && html`<${SettleByReading} title="The step ${step}" device_id=${command.device_id} command_id=${command_id} />`}
      </div>
      ${me().isOperator && html`
        <${Form} label="Answer" about=${finding?.status} onSend=${decide}>
          <${Reason} required />
          <div class="answers">
            <button disabled hidden />
            ${answers.map((it) => html`<${Answer} key=${it.decision} answer=${it} label=${(undo ? UNDO_LABELS : LABELS)[it.decision]} />`)}
          </div>
        <//>`}
    </div>`;
}

/** @param {{plan: Plan, task: Api.PersonTask, onDone?: () => void}} props */
function Task({ plan, task, onDone }) {
  const asked = Object.entries(task.enter);

  /** @param {Entries} entries */
  function confirm(entries) {
    const values = Object.fromEntries(asked.map(([name]) => [name, Number(entries[`value.${name}`])]));
    return deliver(plan, call("x-fabric.plans.confirm", { plan_id: plan.plan_id, task: task.number, values, note: entries.note || null }), onDone);
  }

  return html`
    <div class="question">
      <div><${Notice} tone="note"><p><strong>${task.message}</strong></p><p class="aside">The step ${task.step}</p><//></div>
      ${me().isOperator && html`
        <${Form} label="Confirm ${task.step}" onSend=${confirm}>
          ${asked.map(([name, unit]) => html`<${Field} name="value.${name}" label=${name} unit=${unit} type="number" step="any" required />`)}
          <${Field} name="note" label="Note (optional)" maxlength="500" />
          <${Choices} choices=${[{ value: "done", label: "I have done it", style: "primary" }]} />
        <//>`}
    </div>`;
}

/** @param {{plan: Plan, onDone?: () => void}} props The steps that wait for a person to do them. */
export const Tasks = ({ plan, onDone }) => plan.tasks?.map((task) => html`<${Task} key=${task.number} plan=${plan} task=${task} onDone=${onDone} />`);
