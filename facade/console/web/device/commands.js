// A command, from the press to its receipt. It goes on while the person is on another page.

import { DEADLINE_MS, NO_ANSWER, commandId, errorOf, failure } from "../api.js";
import { facility, nextStatusOf, refresh } from "../facility.js";
import { Store } from "../store.js";
import { circumstancesOf } from "../view.js";
import { endOf, isInProgress, receiptOf } from "../work/operations.js";
import { Session } from "./session.js";

export const WRITE = "cap.device.configure.v1";
/** An approval lapses after 15 minutes. */
const APPROVAL_WAIT_MS = 14 * 60_000;
/** A long action answers `running` by then, and is followed. */
const FIRST_ANSWER_MS = 1000;
/** Long enough for the page to fail over, and for the members to elect a leader. */
const ASKING_MS = 60_000;

/**
 * @typedef {object} Command
 * @property {"sending" | "approval" | "asking" | "running" | "ended" | "lost"} phase
 * One whose answer did not come is `asking` until its bench is heard, and then `lost` unless it runs. It may have acted.
 * @property {string} id
 * @property {Fields} input
 * @property {Receipt} [receipt]
 * @property {WireError} [error]
 * @property {boolean} [goesOff] It completed, but its session did not end in order.
 * @property {number} [endedAt] When the page learnt of its end.
 * @property {string} [circumstances] The device's, just after its end.
 * @property {() => Promise<unknown>} [abandon] Ends the wait for an approval.
 */

/** The latest command of each form. */
export const commands = new Store(/** @type {Record<string, Command | undefined>} */ ({}));

/** @type {(device: Manifest, binding: Binding) => string} */
export const keyOf = (device, binding) => `${device.device_id} ${binding.resource} ${binding.capability_id}`;

export const isUnderWay = (/** @type {Command | undefined} */ command) =>
  command !== undefined && command.phase !== "ended" && command.phase !== "lost";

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
  const abandoned = new Promise((resolve) => report({ phase: "approval", abandon: async () => resolve((isAbandoned = true)) }));
  const askedAt = Date.now();
  await refresh();
  while (!isAbandoned && Date.now() - askedAt < APPROVAL_WAIT_MS) {
    const view = facility.value;
    const isDecided = view && view.askedAt >= askedAt && !view.inboxError && !view.approvals.some((it) => it.approval_id === approvalId);
    if (isDecided) return ask();
    await Promise.race([facility.next(), abandoned]);
  }
  throw failure(isAbandoned ? "you stopped waiting, and nothing was sent" : "nobody approved it in time, and nothing was sent");
}

/** @type {(key: string, id: string, input: Fields) => Report} */
const reporter = (key, id, input) => (news) => commands.set({ ...commands.value, [key]: { id, input, ...news } });

/** @type {(device: Manifest, binding: Binding, input: Fields, needsPermit: boolean) => Promise<void>} */
export async function send(device, binding, input, needsPermit) {
  const [{ capability_id, resource }, { device_id }, command_id] = [binding, device, commandId()];
  const [session, report] = [Session.forCommand(device), reporter(keyOf(device, binding), command_id, input)];
  const request = { device_id, capability_id, resource, input };
  let isSent = false;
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
    if (isInProgress(first)) report({ phase: "running" });
    end = { phase: "ended", receipt: await endOf(first) };
  } catch (thrown) {
    const error = errorOf(thrown);
    const isInDoubt = error.mhs_code === NO_ANSWER || error.mhs_code.startsWith("MHS.OUTCOME.");
    end = { phase: isSent && isInDoubt ? "lost" : "ended", error };
  }
  if (end.phase === "lost") {
    // The session is kept meanwhile, because work that did begin would end with it.
    report({ phase: "asking", error: end.error });
    const status = await nextStatusOf(device_id, ASKING_MS);
    if (status?.running?.some((it) => it.command_id === command_id)) {
      report({ phase: "running" });
      end = { phase: "ended", receipt: await endOf(/** @type {Receipt} */ ({ device_id, command_id, status: "running" })) };
    }
  }
  // Only once this is done may the person close the tab and count on the output.
  const staysOn = await session.leaveOn();
  const ending = { ...end, endedAt: Date.now(), goesOff: !staysOn && end.receipt?.status === "completed" };
  report(ending);
  refresh().then(() => {
    const [view, latest] = [facility.value, commands.value[keyOf(device, binding)]];
    if (view && latest?.id === command_id && latest.receipt === end.receipt) report({ ...ending, circumstances: circumstancesOf(view, device_id) });
  });
}

/** Takes a command's outcome off its form. */
export const forget = (/** @type {string} */ key) => commands.set({ ...commands.value, [key]: undefined });

/**
 * Asks the bench what became of a command whose outcome is not known.
 * @type {(device: Manifest, binding: Binding, command: Command) => Promise<void>}
 */
export async function inquire(device, binding, { id, input }) {
  const key = keyOf(device, binding);
  const receipt = await endOf(await receiptOf({ device_id: device.device_id, command_id: id }));
  if (commands.value[key]?.id === id) reporter(key, id, input)({ phase: "ended", receipt, endedAt: Date.now() });
  refresh();
}

// Closing the tab closes its sessions, and so cancels their work.
addEventListener("beforeunload", (event) => {
  if (Object.values(commands.value).some(isUnderWay)) event.preventDefault();
});
