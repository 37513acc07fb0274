// Following and cancelling an operation, whoever began it and in whichever tab.

import { DEADLINE_MS, call } from "../api.js";
import { inBriefSession } from "../device/session.js";
import { facility, refresh } from "../facility.js";

/** A cancel answers `running` by then if the instrument has not stopped, and is followed. */
const FIRST_ANSWER_MS = 1000;

export const isInProgress = (/** @type {Receipt} */ receipt) => ["accepted", "running"].includes(receipt.status);

/** @type {(command: {device_id: string, command_id: string}) => Promise<Receipt>} It never sends the command again. */
export const receiptOf = ({ device_id, command_id }) => call("x-fabric.commands.get", { device_id, command_id, deadline_ms: DEADLINE_MS });

/**
 * The final receipt. Its bench ends every operation in time, so this waits only as long as that is away.
 * @param {Receipt} receipt
 */
export async function endOf(receipt) {
  const { device_id, command_id } = receipt;
  if (isInProgress(receipt)) refresh();
  while (isInProgress(receipt)) {
    const status = (await facility.next())?.safety.get(device_id);
    const mayHaveEnded = status && !status.running?.some((it) => it.command_id === command_id);
    if (mayHaveEnded) receipt = await receiptOf(receipt).catch(() => receipt);
  }
  return receipt;
}

/** @type {(device_id: string, operation_id: string, reason: string | null) => Promise<Receipt>} */
export function cancel(device_id, operation_id, reason) {
  const params = { operation_id, deadline_ms: FIRST_ANSWER_MS, "x-fabric": { reason: reason ?? "the console's cancel button" } };
  return inBriefSession(device_id, (session_id) => call("mhs.operations.cancel", { ...params, session_id }, { lane: "urgent" })).finally(refresh);
}
