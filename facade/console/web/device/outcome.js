// What a form says of its latest command. The receipt gives the past; the present comes from the view.

import { useAction } from "../asking.js";
import { useFacility, useIsLive } from "../facility.js";
import { html } from "../html.js";
import { receiptLink } from "../route.js";
import { clock, inBrief, words } from "../text.js";
import { useEffect } from "../vendor/hooks.js";
import { circumstancesOf } from "../view.js";
import { Explanation, Notice, Problem, toneOf } from "../widgets.js";
import { cancel } from "../work/operations.js";
import { ProgressBar, extentOf, useProgress } from "../work/progress.js";
import { WRITE, forget, inquire, keyOf } from "./commands.js";

/** @typedef {{device: Manifest, binding: Binding, command: import("./commands.js").Command}} Props */

/** @param {{label: string, work: () => Promise<unknown>}} props */
function Offer({ label, work }) {
  const { error, run } = useAction();
  return html`<button type="button" class="small" onClick=${() => run(work)}>${label}</button>${error && html`<${Explanation} error=${error} />`}`;
}

/** @param {Props} props */
function UnderWay({ device: { device_id }, binding, command }) {
  const { tone, word, detail, operation } = useProgress(device_id, command.id);
  return html`
    <${Notice} tone=${tone}>
      <p><strong>${word}</strong> ${inBrief(command.input, binding.input_schema)}</p>
      <p><${ProgressBar} operation=${operation} /> ${detail}</p>
      ${operation?.cancellable && html`<${Offer} label="Cancel" work=${() => cancel(device_id, operation.operation_id, null)} />`}
    <//>`;
}

/** @param {Props & {receipt: Receipt}} props */
function Ended({ device, binding, command, receipt }) {
  const [view, isLive] = [useFacility(), useIsLive()];
  const status = isLive ? view.safety.get(device.device_id) : undefined;
  const { cancellation, status: state } = receipt;
  const isCutShort = cancellation !== undefined && state !== "completed";
  const output = binding.capability_id !== WRITE && !isCutShort && inBrief(receipt.output, binding.output_schema);
  // The output is listed until the instrument confirms its safe state.
  const hasStoppedSince = view.askedAt >= (command.endedAt ?? 0) && status && !status.unreachable && status.output?.state !== "switching_off";
  const isInDoubt = cancellation?.safe_state_achieved === false && !hasStoppedSince;
  const safeState = cancellation?.safe_state_achieved ? "It reached its safe state." : "It confirmed its stop only later.";
  const goesOff = command.goesOff && status?.output?.state !== "left_on";
  return html`
    <${Notice} tone=${isInDoubt ? "bad" : goesOff ? "warn" : toneOf(state)}>
      ${isInDoubt && html`<p><strong>It has not confirmed its stop, and may still be running.</strong> Look at the instrument.</p>`}
      <p><strong>${words(state)}</strong> ${inBrief(command.input, binding.input_schema)} at ${clock(receipt.ended_at ?? receipt.accepted_at)} · <a href=${receiptLink(receipt)}>Receipt</a></p>
      ${receipt.error && html`<${Explanation} error=${receipt.error} />`}
      ${isCutShort && html`<p><strong>${extentOf(receipt, binding)}</strong></p>`}
      ${cancellation && html`<p>${isCutShort ? "By" : "It took effect, although it was asked to stop by"} ${cancellation.requested_by}: ${cancellation.reason}. ${!isInDoubt && safeState}</p>`}
      ${output && html`<p class="aside">${output}</p>`}
      ${goesOff && html`<p><strong>It may not stay on.</strong> The bench did not confirm that, and then switches it off within 3 minutes. Set it again.</p>`}
    <//>`;
}

/** @param {Props} props */
export function Outcome(props) {
  const { device, binding, command } = props;
  const { phase, receipt, error, abandon } = command;
  const [view, isLive] = [useFacility(), useIsLive()];
  const circumstances = circumstancesOf(view, device.device_id);
  const isOpen = phase === "lost" || receipt?.status === "unknown";
  useEffect(() => {
    if (isOpen && isLive && view.safety.has(device.device_id)) inquire(device, binding, command).catch(() => {});
  }, [isOpen, isLive, circumstances]);
  // A refusal or a setting holds only while the device stays as it was. Work that was done stays done.
  const isPassing = phase === "ended" && (!receipt || receipt.status === "rejected" || (receipt.status === "completed" && binding.capability_id === WRITE));
  const isOutdated = isPassing && command.circumstances !== undefined && command.circumstances !== circumstances;
  useEffect(() => void (isOutdated && forget(keyOf(device, binding))), [isOutdated]);

  const sent = inBrief(command.input, binding.input_schema);
  if (phase === "sending") return html`<${Notice} tone="note"><strong>Sending</strong> ${sent}<//>`;
  if (phase === "approval") {
    return html`<${Notice} tone="warn">
      <p><strong>Waiting for another operator's approval.</strong> Then this is sent at once: ${sent}</p>
      <${Offer} label="Stop waiting" work=${abandon} />
    <//>`;
  }
  if (phase === "running") return html`<${UnderWay} ...${props} />`;
  if (phase === "asking" || phase === "lost") {
    return html`<${Notice} tone="warn">
      <p><strong>The outcome is not known:</strong> ${error?.message}. It may have acted, so do not send it again.</p>
      <p class="aside">Command <code>${command.id}</code></p>
      ${phase === "asking" ? html`<p>Asking its bench…</p>` : html`<${Offer} label="Ask what happened" work=${() => inquire(device, binding, command)} />`}
    <//>`;
  }
  return receipt ? html`<${Ended} ...${props} receipt=${receipt} />` : html`<${Problem} error=${error} />`;
}
