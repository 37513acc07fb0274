// A command, from the press to its receipt. It goes on while the person is on another page.

import { DEADLINE_MS, NO_ANSWER, call, commandId, errorOf, failure } from "../api.js";
import { facility, refresh } from "../facility.js";
import { pause } from "../repeat.js";
import { Store } from "../store.js";
import { Session } from "./session.js";

export const WRITE = "cap.device.configure.v1";
const FOLLOW_MS = 500;
/** An approval lapses after 15 minutes. */
const APPROVAL_WAIT_MS = 14 * 60_000;
const OUT_OF_SIGHT_MS = 60_000;
/** A long action answers `running` by then, and is followed. */
const FIRST_ANSWER_MS = 1000;

/**
 * @typedef {object} Command
 * @property {"sending" | "approval" | "running" | "ended" | "lost"} phase A lost one may have acted.
 * @property {string} id
 * @property {Fields} input
 * @property {Receipt} [receipt]
 * @property {WireError} [error]
 * @property {boolean} [goesOff] It completed, but its session did not end in order.
 * @property {() => Promise<unknown>} [cancel]
 */

/** The latest command of each form. */
export const commands = new Store(/** @type {Record<string, Command | undefined>} */ ({}));

/** @type {(device: Manifest, binding: Binding) => string} */
export const keyOf = (device, binding) => `${device.device_id} ${binding.resource} ${binding.capability_id}`;

export const isUnderWay = (/** @type {Command | undefined} */ command) =>
  command !== undefined && command.phase !== "ended" && command.phase !== "lost";

const isInProgress = (/** @type {Receipt} */ receipt) => ["accepted", "running"].includes(receipt.status);

/** @typedef {(news: Omit<Command, "id" | "input">) => void} Report */

/** @type {(session: Session, request: Params<"mhs.safety.permit">, report: Report) => Promise<string>} */
async function obtainPermit(session, request, report) {
  const ask = async () => (await session.call("mhs.safety.permit", request)).permit_id;
  let approvalId, isAbandoned = false;
  try {
    return await ask();
  } catch (thrown) {
    approvalId = errorOf(thrown).details?.approval_id;
    if (errorOf(thrown).mhs_code !== "MHS.SAFETY.APPROVAL_REQUIRED") throw thrown;
  }
  report({ phase: "approval", cancel: async () => (isAbandoned = true) });
  await refresh();
  const askedAt = Date.now();
  while (!isAbandoned && Date.now() - askedAt < APPROVAL_WAIT_MS) {
    const view = facility.value;
    const isDecided = view && view.at > askedAt && !view.inboxError && !view.approvals.some((it) => it.approval_id === approvalId);
    if (isDecided) return ask();
    await pause(FOLLOW_MS);
  }
  throw failure(isAbandoned ? "you stopped waiting, and nothing was sent" : "nobody approved it in time, and nothing was sent");
}

/** @type {(session: Session, first: Receipt, report: Report) => Promise<Receipt>} */
async function follow(session, first, report) {
  const operation = { operation_id: first.operation_id ?? "", deadline_ms: DEADLINE_MS };
  const cancel = () => session.call("mhs.operations.cancel", { ...operation, "x-fabric": { reason: "the console's cancel button" } });
  let [receipt, seenAt] = [first, Date.now()];
  // The bench ends every operation within its `max_duration_ms`.
  while (isInProgress(receipt)) {
    report({ phase: "running", receipt, cancel });
    await pause(FOLLOW_MS);
    try {
      receipt = await session.call("mhs.operations.get", operation);
      seenAt = Date.now();
    } catch (thrown) {
      if (Date.now() - seenAt > OUT_OF_SIGHT_MS) throw thrown;
    }
  }
  return receipt;
}

/** @type {(key: string, id: string, input: Fields) => Report} */
const reporter = (key, id, input) => (news) => commands.set({ ...commands.value, [key]: { id, input, ...news } });

/** @type {(device: Manifest, binding: Binding, input: Fields, needsPermit: boolean) => Promise<void>} */
export async function send(device, binding, input, needsPermit) {
  const [{ capability_id, resource }, { device_id }, command_id] = [binding, device, commandId()];
  const [session, report] = [Session.forCommand(device), reporter(keyOf(device, binding), command_id, input)];
  const request = { device_id, capability_id, resource, input };
  let [isSent, isTaken] = [false, false];
  /** @type {Parameters<Report>[0]} */
  let end;
  report({ phase: "sending" });
  try {
    const permit_id = needsPermit ? await obtainPermit(session, request, report) : null;
    report({ phase: "sending" });
    const deadline_ms = binding.constraints?.long_running ? FIRST_ANSWER_MS : DEADLINE_MS;
    const terms = { command_id, permit_id, deadline_ms };
    isSent = true;
    const first = await (capability_id === WRITE
      ? session.call("mhs.resource.write", { device_id, resource_id: resource, patch: input, ...terms })
      : session.call("mhs.command", { ...request, ...terms }));
    isTaken = true;
    end = { phase: "ended", receipt: await follow(session, first, report) };
  } catch (thrown) {
    const error = errorOf(thrown);
    const isInDoubt = error.mhs_code === NO_ANSWER || error.mhs_code.startsWith("MHS.OUTCOME.");
    end = { phase: isTaken || (isSent && isInDoubt) ? "lost" : "ended", error };
  }
  // Only once this is done may the person close the tab and count on the output.
  const staysOn = await session.leaveOn();
  report({ ...end, goesOff: !staysOn && end.receipt?.status === "completed" });
  refresh();
}

/**
 * Asks the bench what became of a lost command. It never sends the command again.
 * @type {(device: Manifest, binding: Binding, lost: Command) => Promise<void>}
 */
export async function inquire(device, binding, { id, input }) {
  /** @type {Receipt} */
  const receipt = await call("x-fabric.commands.get", { device_id: device.device_id, command_id: id });
  if (isInProgress(receipt)) throw failure("it is still running", "Ask again when it has had time to end.");
  reporter(keyOf(device, binding), id, input)({ phase: "ended", receipt });
}

// Closing the tab closes its sessions, and so cancels their work.
addEventListener("beforeunload", (event) => {
  if (Object.values(commands.value).some(isUnderWay)) event.preventDefault();
});
