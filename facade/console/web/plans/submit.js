// From a plan's file, through preflight, to its run.

import { call, commandId, failure, tell } from "../api.js";
import { labelOf } from "../evidence/search.js";
import { facility, refresh } from "../facility.js";
import { Field, Form } from "../forms.js";
import { html } from "../html.js";
import { planLink } from "../route.js";
import { Store } from "../store.js";
import { capitalised, clock, counted, quantity } from "../text.js";
import { useRef, useState } from "../vendor/hooks.js";
import { Badge, Card, Notice, withCode } from "../widgets.js";

const MAX_FILE_BYTES = 256 * 1024;
const PREFLIGHT_MS = 30_000;
const EXAMPLE = `version = 1
name = "sweep"
revision = "1"

[[step]]
name = "points"
run = "point"
for = { name = "level", from = 0, to = 5, points = 11 }

[[routine.point]]
name = "set"
device = "b1/psu"
write = { voltage = "\${level}" }

[[routine.point]]
name = "look"
device = "b1/psu"
read = true`;

/** What was typed outlasts a look at another page. */
const draft = new Store("");

/**
 * @typedef {{plan: any, inputs: Fields, device_ids: string[], labels: Record<string, string>}} Submission
 * @typedef {{submission: Submission, report: Api.PreflightReport, at: number, command_id: string}} Checked
 *   The plan's id is fixed here, so that pressing Run again after a lost answer starts no second plan.
 */

/** @type {<T>(submission: Submission, work: (session_id: string) => Promise<T>) => Promise<T>} */
async function inSession({ device_ids, labels }, work) {
  // The member names a device that it lacks, together with the step. A session needs one that it has.
  const devices = [...(facility.value?.devices.values() ?? [])];
  const known = devices.filter((it) => device_ids.includes(it.device_id));
  const covered = known.length ? known : [devices.find((it) => it.mode === "simulated") ?? devices[0]].filter(Boolean);
  const { session_id } = await call("mhs.session.open", { device_ids: covered.map((it) => it.device_id), "x-fabric": { labels } });
  return work(session_id).finally(() => tell("mhs.session.close", { session_id }));
}

/** An input takes the type of its default. @type {(name: string, text: string, fallback: unknown) => unknown} */
function inputValue(name, text, fallback) {
  if (typeof fallback === "string") return text;
  try {
    const value = JSON.parse(text);
    if (typeof value === typeof fallback) return value;
  } catch {
    // It is refused below, with what is expected.
  }
  throw failure(`the input \`${name}\` cannot be ${quantity(text)}`, `Write it like its default, ${quantity(fallback)}.`);
}

/** @param {{checked: Checked}} props */
function Report({ checked: { submission, report, at, command_id } }) {
  async function run() {
    const { plan, inputs } = submission;
    await inSession(submission, (session_id) => call("mhs.composition.run", { session_id, command_id, plan, inputs, deadline_ms: 1 }));
    await refresh();
    location.hash = planLink(command_id);
  }
  /** @type {(tone: import("../widgets.js").Tone, word: string, step: string | null, message: string) => unknown} */
  const finding = (tone, word, step, message) => html`
    <li><${Badge} tone=${tone}>${word}<//><p>${step && html`<strong>${step}</strong> `}${withCode(message)}</p></li>`;
  return html`
    <${Notice} tone=${report.ok ? "good" : "bad"}>
      <strong>${report.ok ? "No problem" : counted(report.problems.length, "problem")} in ${counted(report.steps_total, "step")}</strong>
      ${" "}at ${clock(at)}. Nothing acted.
    <//>
    <ul class="findings">
      ${report.problems.map(({ step, error }) => finding("bad", error.details?.undo ? "Undo" : "Problem", step, error.message))}
      ${report.notes.map(({ step, kind, message }) => finding("note", capitalised(kind), step, message))}
    </ul>
    <p class="aside">${report.disclaimer}</p>
    ${report.ok && html`<${Form} label="Run" onSend=${run}><div class="buttons"><button class="primary">Run ${submission.plan.name}</button></div><//>`}`;
}

export function NewPlan() {
  const text = draft.use();
  const [defaults, setDefaults] = useState(/** @type {Fields} */ ({}));
  const [checked, setChecked] = useState(/** @type {Checked | null} */ (null));
  const [fileFault, setFileFault] = useState("");
  const edits = useRef(0);

  /** A report is of exactly what the form held, so any edit ends it, even one made while it is on its way. */
  function forgetReport() {
    edits.current += 1;
    setChecked(null);
  }

  /** @param {Event & {currentTarget: HTMLInputElement}} event */
  async function open({ currentTarget: chooser }) {
    const file = chooser.files?.[0];
    if (!file) return;
    setFileFault(file.size > MAX_FILE_BYTES ? `${file.name} is over 256 KiB, which no plan is.` : "");
    if (file.size <= MAX_FILE_BYTES) draft.set(await file.text());
    chooser.value = "";
    forgetReport();
  }

  /** @param {import("../forms.js").Entries} entries */
  async function preflight(entries) {
    forgetReport();
    const edit = edits.current;
    const { plan, device_ids } = await call("x-fabric.plans.read", { text });
    setDefaults(plan.inputs ?? {});
    const typed = Object.keys(plan.inputs ?? {}).filter((name) => entries[`input.${name}`]);
    const inputs = Object.fromEntries(typed.map((name) => [name, inputValue(name, entries[`input.${name}`], plan.inputs[name])]));
    const labels = Object.assign({}, ...entries.labels.split(",").map((it) => it.trim()).filter(Boolean).map(labelOf));
    const submission = { plan, inputs, device_ids, labels };
    const report = await inSession(submission, (session_id) => call("x-fabric.plans.preflight", { session_id, plan, inputs }, { patienceMs: PREFLIGHT_MS }));
    if (edit === edits.current) setChecked({ submission, report, at: Date.now(), command_id: commandId() });
  }

  const chooser = html`<label class="button small">Open a file…<input type="file" accept=".toml,.json" class="unseen" onChange=${open} /></label>`;
  return html`
    <h1>New plan</h1>
    <div class="columns start">
      <div onInput=${forgetReport}>
        <${Card} title="The plan" aside=${chooser}>
          ${fileFault && html`<${Notice} tone="bad">${fileFault}<//>`}
          <${Form} label="The plan" about=${text} onSend=${preflight}>
            <textarea aria-label="Its text, in TOML or JSON" required spellcheck=${false} autocapitalize="off" wrap="off" placeholder=${EXAMPLE}
              value=${text} onInput=${(/** @type {Event & {currentTarget: HTMLTextAreaElement}} */ event) => draft.set(event.currentTarget.value)} />
            <div class="fields">
              ${Object.entries(defaults).map(([name, value]) => html`<${Field} key=${name} name="input.${name}" label=${name} placeholder=${quantity(value)} hint="An input of the plan" />`)}
              <${Field} name="labels" label="Labels (optional)" hint="Such as sample=A7, run=42" />
            </div>
            <div class="buttons"><button class=${checked?.report.ok ? "" : "primary"}>Preflight</button></div>
          <//>
        <//>
      </div>
      <div>
        <${Card} title="Preflight">
          ${checked
            ? html`<${Report} checked=${checked} />`
            : html`<p class="aside">Preflight takes every step through the devices' limits, as they are now. Nothing acts. A plan that passes can be run from here.</p>`}
        <//>
      </div>
    </div>`;
}
