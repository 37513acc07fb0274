// Signing: an approval, or a run.

import { me } from "./account.js";
import { call, errorOf } from "./api.js";
import { useAnswer } from "./asking.js";
import { Field, Form, Reason } from "./forms.js";
import { html } from "./html.js";
import { signInAgain } from "./provider.js";
import { counted, words } from "./text.js";
import { Badge, Card, Facts, Notice, Problem, Table, Time } from "./widgets.js";

/** @type {Api.Meaning[]} */
const MEANINGS = ["review", "approval", "authorship", "responsibility"];

/** @type {Record<Api.SignatureState, [import("./widgets.js").Tone, string]>} */
const STATES = {
  matches: ["good", "Unchanged"],
  differs: ["bad", "Not those in the record"],
  unchecked: ["unknown", "Cannot be checked here"],
};

/**
 * As `call`. If the facility wants a fresh sign-in, the person signs in first, in a pop-up.
 * @type {typeof call}
 */
export const signed = async (method, params) => {
  try {
    return await call(method, params);
  } catch (thrown) {
    if (errorOf(thrown).details?.reason !== "fresh_sign_in_required") throw thrown;
    await signInAgain();
    return call(method, params);
  }
};

/** @param {Api.CheckedSignature} checked */
function row({ receipt_id, signature, covers, state, later, reason, gaps }) {
  const [tone, verdict] = STATES[state];
  return {
    key: receipt_id,
    cells: [
      html`<bdi>${signature.name}</bdi>${signature.counts_as && html`<p class="aside">with a token that counts as ${signature.counts_as}</p>`}`,
      html`${words(signature.meaning)}${reason && html`<p class="aside">${reason}</p>`}`,
      html`<${Time} at=${signature.at} />`,
      html`${counted(covers.receipts, "receipt")} <${Badge} tone=${tone}>${verdict}<//>
        ${later > 0 && html` <${Badge} tone="warn">${counted(later, "later receipt")} not signed<//>`}
        ${gaps.map((gap) => html`<p class="aside">When it was signed: ${gap}.</p>`)}`,
    ],
  };
}

/**
 * A run's signatures, and the form for another. It does not ask again by itself, so that receipts
 * which came while the person read the run are not signed unseen.
 * @param {{run: {plan_id?: string, labels?: Record<string, string>}}} props
 */
export function SignOff({ run }) {
  const { answer, error, reload } = useAnswer(() => call("x-fabric.signatures.list", run), [JSON.stringify(run)]);
  const covers = answer?.covers;

  /** @param {import("./forms.js").Entries} entries */
  async function sign({ meaning, reason }) {
    if (!covers) return;
    await signed("x-fabric.signatures.add", { ...run, digest: covers.digest, meaning: /** @type {Api.Meaning} */ (meaning), reason: reason || null });
    reload();
  }

  return html`
    <${Card} title="Signatures" aside=${html`<button class="small" onClick=${reload}>Check again</button>`}>
      <${Problem} error=${error} />
      ${answer?.gaps.map((gap) => html`<${Notice} tone="warn">${gap}.<//>`)}
      ${!error && html`<${Table} columns=${["Name", "Meaning", "Signed", "Covers"]} rows=${answer?.signatures.map(row)} empty="Nobody has signed this run." />`}
      ${covers && html`<${Facts} facts=${[["Receipts", `${covers.receipts}`], ["Digest", html`<code>${covers.digest}</code>`]]} />`}
      ${covers && me().isPerson && html`
        <${Form} label="Sign this run" onSend=${sign}>
          <div class="fields">
            <${Field} name="meaning" label="Meaning" options=${MEANINGS.map((it) => [it, words(it)])} />
            <${Reason} />
          </div>
          <div class="buttons"><button class="primary">Sign</button></div>
        <//>`}
    <//>`;
}
