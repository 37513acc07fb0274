// JSON-RPC to the present member.

import { isMemberInDoubt, member, otherMembers, recognise, untilGivenUp } from "./members.js";
import { pause } from "./repeat.js";
import { Store } from "./store.js";

/** How long the member may wait for a bench. */
export const DEADLINE_MS = 10_000;
const PATIENCE_MS = 20_000;
/** How long the present member has a call to itself, if any member would do. */
const HEAD_START_MS = 1000;
/** A browser opens six connections to a host, for all its windows. Two are left for a reset and the stop. */
const LANES = { usual: 3, poll: 1 };
/** The console's own code for a call that got no answer. It may have acted. */
export const NO_ANSWER = "NO_ANSWER";

/**
 * @typedef {{lane?: "usual" | "poll" | "urgent", patienceMs?: number, keepalive?: boolean, url?: string}} Options
 * An urgent call waits for no other. One with `keepalive`, once sent, outlives the page.
 * `url` is that of a recognised member, in place of the present one.
 */

/** @typedef {Record<string, {result?: any, error?: {data: WireError}}>} Answers */

export class Failure extends Error {
  /** @param {WireError} error */
  constructor(error) {
    super(error.message);
    this.error = error;
  }
}

/**
 * A fault that the console itself finds.
 * @param {string} message
 * @param {string} [remediation]
 */
export const failure = (message, remediation) => new Failure({ mhs_code: "", message, remediation });

/** @type {(thrown: unknown) => WireError} */
export const errorOf = (thrown) =>
  thrown instanceof Failure ? thrown.error : { mhs_code: "", message: String(thrown) };

/** Why the member no longer takes the token. */
export const refusedToken = new Store(/** @type {WireError | null} */ (null));

let token = "";

export const currentToken = () => token;

/** @param {string} secret */
export function setToken(secret) {
  token = secret;
  refusedToken.set(null);
}

/**
 * Sends in the first lane of its kind that no window of this browser is using.
 * @type {(url: string, kind: keyof typeof LANES, send: () => Promise<string>) => Promise<string>}
 */
function inLane(url, kind, send) {
  const taken = new AbortController();
  const enter = () => {
    taken.signal.throwIfAborted();
    taken.abort();
    return send();
  };
  const lanes = Array.from({ length: LANES[kind] }, (_, lane) => `${url} ${kind} ${lane}`);
  return Promise.any(lanes.map((lane) => navigator.locks.request(lane, { signal: taken.signal }, enter)));
}

/** @type {(method: string, params: object) => object} */
const request = (method, params) => ({ jsonrpc: "2.0", id: method, method, params });

/** @type {(url: string, body: object, init: RequestInit) => Promise<Response>} */
const post = (url, body, init) =>
  fetch(`${url}/mhs/v1/rpc`, {
    method: "POST",
    headers: { Authorization: `Bearer ${token}`, "Content-Type": "application/json" },
    body: JSON.stringify(body),
    redirect: "error",
    ...init,
  });

/** @type {(body: object, options: Options) => Promise<{text: string, answer: any}>} */
async function exchange(body, { lane = "usual", patienceMs = PATIENCE_MS, keepalive, url: other }) {
  const url = other ?? member.value.url;
  // A call that waits for a silent member holds up what follows it. An urgent one holds up nothing, and may yet get through.
  const givenUp = lane === "urgent" ? [] : [untilGivenUp()];
  let status = 0;
  const send = async () => {
    const signal = AbortSignal.any([AbortSignal.timeout(patienceMs), ...givenUp]);
    if (!other && isMemberInDoubt()) await recognise(url, signal);
    const response = await post(url, body, { signal, keepalive });
    status = response.status;
    return response.text();
  };
  let text, answer;
  try {
    text = await (lane === "urgent" ? send() : inLane(url, lane, send));
    answer = JSON.parse(text);
  } catch {
    throw new Failure({ mhs_code: NO_ANSWER, message: `${new URL(url).host} did not answer` });
  }
  if (status === 401) refusedToken.set(answer.error.data);
  if (answer.error) throw new Failure(answer.error.data);
  return { text, answer };
}

/** @type {<M extends Method>(method: M, params?: Params<M>, options?: Options) => Promise<Result<M>>} */
export async function call(method, params, options = {}) {
  return (await exchange(request(method, params ?? {}), options)).answer.result;
}

/**
 * An urgent call that does no harm if it acts twice. If the present member is slow or fails,
 * it goes to all the others too, and the first result counts.
 * @type {<M extends Method>(method: M, params: Params<M>, patienceMs: number) => Promise<Result<M>>}
 */
export async function callAnyMember(method, params, patienceMs) {
  const first = call(method, params, { lane: "urgent", patienceMs });
  const elsewhere = async () => {
    const isAnswered = await Promise.race([first.then(() => true, () => false), pause(HEAD_START_MS)]);
    if (isAnswered) return first;
    const others = otherMembers(AbortSignal.timeout(patienceMs));
    return Promise.any(others.map(async (other) => call(method, params, { lane: "urgent", patienceMs, url: (await other).url })));
  };
  return Promise.any([first, elsewhere()]).catch(() => first);
}

/**
 * A result, and its text as the member wrote it: JavaScript would respell its numbers.
 * @type {<M extends Method>(method: M, params: Params<M>, options: Options) => Promise<{result: Result<M>, text: string}>}
 */
export async function callVerbatim(method, params, options) {
  const { text, answer } = await exchange(request(method, params), options);
  const key = '"result":';
  return { result: answer.result, text: text.slice(text.indexOf(key) + key.length, text.lastIndexOf("}")) };
}

/**
 * Different methods in one request. Each has its own answer, under its name.
 * @type {(calls: Record<string, Fields>, options: Options) => Promise<Answers>}
 */
export async function batch(calls, options) {
  const requests = Object.entries(calls).map(([method, params]) => request(method, params));
  const { answer } = await exchange(requests, options);
  return Object.fromEntries(answer.map((/** @type {{id: string}} */ entry) => [entry.id, entry]));
}

/**
 * A call whose answer does not matter, and which is sent even if the page is closing.
 * @type {<M extends Method>(method: M, params: Params<M>) => void}
 */
export function tell(method, params) {
  if (!isMemberInDoubt()) post(member.value.url, request(method, params), { keepalive: true }).catch(() => {});
}

/** A new ULID. */
export function commandId() {
  const digits = "0123456789ABCDEFGHJKMNPQRSTVWXYZ";
  const time = [...Date.now().toString(32).padStart(10, "0")].map((digit) => parseInt(digit, 32));
  return [...time, ...crypto.getRandomValues(new Uint8Array(16))].map((value) => digits[value % 32]).join("");
}
