import { me } from "../account.js";
import { call } from "../api.js";
import { useAnswer } from "../asking.js";
import { Choices, Field, Form, Reason } from "../forms.js";
import { html } from "../html.js";
import { evidenceLink } from "../route.js";
import { tagged } from "../text.js";
import { DeviceName, Facts, Problem, Status, Table } from "../widgets.js";

/** @type {Record<string, [value: string, label: string, meaning: string][]>} */
const ANSWERS = {
  failed: [
    ["retry", "Retry", "Runs the step again."],
    ["continue", "Skip", "Goes on without it. The plan can then only end as failed."],
    ["compensate", "Undo", "Undoes the completed steps, newest first."],
    ["halt", "Halt", "Ends the plan, after its finally steps. What it has on goes off, unless the device is set to hold."],
  ],
  unknown: [
    ["continue", "Continue", "You attest that the step took effect. The plan goes on."],
    ["retry", "Retry", "You attest that it did not. It runs again."],
    ["compensate", "Undo", "Undoes the completed steps. This one stays unknown."],
    ["halt", "Halt", "Ends the plan after its finally steps, and attests nothing. What it has on goes off, unless the device is set to hold."],
  ],
  paused: [
    ["resume", "Resume", "Goes on with the next step."],
    ["cancel", "Cancel", "Ends the plan, after its finally steps. What it has on goes off, unless the device is set to hold."],
  ],
};

/** @param {{plan: Plan, task: NonNullable<Plan["tasks"]>[number], onDone: import("./page.js").OnDone}} props */
function Task({ plan, task, onDone }) {
  const asked = Object.entries(task.enter);

  /** @param {import("../forms.js").Entries} entries */
  async function confirm(entries) {
    const values = Object.fromEntries(asked.map(([name]) => [name, Number(entries[`value.${name}`])]));
    await call("x-fabric.plans.confirm", { plan_id: plan.plan_id, task: task.number, values, note: entries.note || null });
    await onDone(`The plan ${plan.name} has your word that ${task.step} is done.`);
  }

  return html`
    <${Form} label="Confirm ${task.step}" onSend=${confirm}>
      <p><strong>${task.message}</strong></p>
      ${asked.map(([name, unit]) => html`<${Field} name="value.${name}" label=${name} unit=${unit} type="number" step="any" required />`)}
      <${Field} name="note" label="Note (optional)" maxlength="500" />
      <${Choices} choices=${[{ value: "done", label: "I have done it", style: "primary" }]} />
    <//>`;
}

/** @param {{plan: Plan, onDone: import("./page.js").OnDone}} props */
export function PlanItem({ plan, onDone }) {
  const { plan_id, question, paused, tasks = [] } = plan;
  /** @type {{answer?: Plan, error?: WireError}} */
  const { answer: detail, error } = useAnswer(() => call("x-fabric.plans.get", { plan_id }), [plan.steps_done]);
  const answers = ANSWERS[question?.kind ?? "paused"];

  /** @param {import("../forms.js").Entries} entries */
  async function decide({ choice, reason }) {
    const decision = /** @type {Params<"x-fabric.plans.decide">["decision"]} */ (choice);
    const verb = /** @type {"resume" | "cancel"} */ (choice);
    if (question) await call("x-fabric.plans.decide", { plan_id, question: question.number, decision, reason });
    else await call(`x-fabric.plans.${verb}`, { plan_id, reason: reason || null });
    await onDone(`The plan ${plan.name} has your answer: ${answers.find(([value]) => value === choice)?.[1]}.`);
  }

  const rows = detail?.steps?.map(({ name, undo, state, device_id, error }) => ({
    cells: [
      html`${undo && "Undo "}${name}${error && html`<p class="aside">${error.message}</p>`}`,
      device_id && html`<${DeviceName} id=${device_id} />`,
      html`<${Status} status=${state} />`,
    ],
  }));
  const situation = !question && tasks.length ? `It waits for a person: ${tasks.map((it) => it.message).join(" · ")}`
    : !question ? `Paused ${paused ? tagged(paused) : ""}`
    : question.kind === "failed" ? `The step ${question.step} failed.`
    : `Nobody knows whether the step ${question.step} took effect.`;
  return html`
    <article aria-label="Plan ${plan.name}">
      <div>
        <h3>${plan.name} <span class="aside">revision ${plan.revision}</span></h3>
        <p>${situation}</p>
        <p class="aside">
          Run by ${plan.principal} · ${plan.steps_done} of ${plan.steps_total} steps done · <a href=${evidenceLink({ label: `plan=${plan_id}` })}>Receipts</a>
        </p>
        ${error ? html`<${Problem} error=${error} />` : html`<${Table} columns=${["Step", "Device", "State"]} rows=${rows} empty="" />`}
      </div>
      ${me().isOperator && tasks.map((task) => html`<${Task} key=${task.number} plan=${plan} task=${task} onDone=${onDone} />`)}
      ${(question ? me().isOperator : paused) && html`
        <${Form} label="Answer" onSend=${decide}>
          <${Facts} facts=${answers.map(([, label, meaning]) => [label, meaning])} />
          <${Reason} required=${Boolean(question)} />
          <${Choices} choices=${answers.map(([value, label]) => ({ value, label }))} />
        <//>`}
    </article>`;
}
