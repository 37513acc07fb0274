// What a person can do about an error. The API's own advice is for programs, which have methods,
// sessions and command ids; a person at the console has none of those.

/** @type {Record<string, string>} By an error's reason, or else by its code. */
const ADVICE = {
  interrupted: "Nothing was sent. Look at the device, and send it again if the work can go on.",
  kind_mismatch: "Choose the kind that the name says, or another name.",
  no_quorum: "Start the members that are down. Until then, a stop still works.",
  plan_invalid: "Correct the plan.",
  step_completed: "Choose again among the answers that the plan now offers.",
  step_not_completed: "Choose again among the answers that the plan now offers.",
  "MHS.AUTH.HARDWARE_DISABLED": "An operator arms it, or lifts the lockout, on its page.",
  "MHS.CAPABILITY.INPUT_INVALID": "Correct the entry, and send it again.",
  "MHS.DEVICE.OFFLINE": "See that its bench runs and that the instrument is connected.",
  "MHS.DEVICE.UNKNOWN": "The overview has every device that you may read.",
  "MHS.OPERATION.NOT_CANCELLABLE": "Let it finish, or stop the device.",
  "MHS.OUTCOME.TIMEOUT": "Look at the device before you send anything again.",
  "MHS.OUTCOME.UNKNOWN": "It may have acted, so do not send it again. An operator resolves it in the inbox.",
  "MHS.SAFETY.APPROVAL_REQUIRED": "An operator approves it in the inbox.",
  "MHS.SAFETY.ESTOP_ENGAGED": "Find the cause of the stop, and reset the device.",
  "MHS.SESSION.CAPABILITY_NOT_GRANTED": "Ask an operator for a grant.",
  "MHS.SESSION.DEVICE_NOT_GRANTED": "Ask an operator for a grant.",
};

/** A method's or a parameter's name, or something that only a program holds. */
const FOR_PROGRAMS = /(mhs|x-fabric)\.[a-z]|`[a-z_.]+`|\b(sessions?|permits?|ULID|MCP)\b/;

/** @param {WireError} error */
export function adviceFor({ mhs_code, details, remediation = "" }) {
  const key = [details?.reason, mhs_code].find((it) => Object.hasOwn(ADVICE, it));
  if (key) return ADVICE[key];
  // The console's own errors have no code, and advice that is already for a person.
  if (!mhs_code.startsWith("MHS.")) return remediation;
  return remediation.split(/(?<=\.) /).filter((sentence) => !FOR_PROGRAMS.test(sentence)).join(" ");
}
