// Who is signed in. The token is kept for this tab alone, and ends with it.

import { call, errorOf, failure, setToken } from "./api.js";
import { loadAnew } from "./members.js";
import { finishSignIn, leaveProvider } from "./provider.js";
import { Store } from "./store.js";

const TOKEN_KEY = "labfabric.token";
const FAREWELL_KEY = "labfabric.farewell";

/**
 * @typedef {object} Account
 * @property {string} id
 * @property {string} name
 * @property {boolean} isVouchedFor Whether the identity provider signed this person in.
 * @property {boolean} isOperator
 * @property {boolean} isPerson
 * @property {string} facility
 * @property {string} member
 * @property {number} clockLeadMs How far the facility's clock is ahead of the browser's.
 */

export const account = new Store(/** @type {Account | null} */ (null));

/** The signed-in person. No page is shown without one. */
export const me = () => /** @type {Account} */ (account.value);

export const facilityTime = () => Date.now() + me().clockLeadMs;

/** @param {string} token */
export async function signIn(token) {
  if (!/^[!-~]+$/.test(token)) throw failure("that is not a token", "Paste all of it: one word that starts with lf_.");
  setToken(token);
  /** @type {Hello} */
  const hello = await call("mhs.hello");
  const { member = "", principal } = hello["x-fabric"];
  sessionStorage.setItem(TOKEN_KEY, token);
  account.set({
    id: principal.id,
    name: principal.person?.name ?? principal.id,
    isVouchedFor: Boolean(principal.person),
    isOperator: principal.kind === "operator",
    isPerson: principal.kind === "operator" || principal.kind === "human",
    facility: hello.endpoint_id.replace(/^\w+:\/\//, "").split("/")[0],
    member,
    clockLeadMs: Date.parse(hello.time.now) - Date.now(),
  });
}

/**
 * Loads the page anew, so that nothing of this person's stays in memory.
 * @param {WireError} [why]
 */
export async function signOut(why) {
  sessionStorage.removeItem(TOKEN_KEY);
  if (!why && account.value?.isVouchedFor) await leaveProvider();
  if (why) sessionStorage.setItem(FAREWELL_KEY, JSON.stringify(why));
  loadAnew();
}

/** Moves the token of a sign-in link out of the address. True if there was one. */
export function takeLinkToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token === null) return false;
  history.replaceState(null, "", location.pathname);
  sessionStorage.setItem(TOKEN_KEY, token);
  return true;
}

/**
 * Signs in with what the identity provider sent, or with this tab's token if it has one.
 * @returns {Promise<WireError | null>} Why nobody is signed in, if there is something to say.
 */
export async function resume() {
  try {
    const issued = await finishSignIn();
    if (issued) sessionStorage.setItem(TOKEN_KEY, issued);
  } catch (thrown) {
    return errorOf(thrown);
  }
  const [token, farewell] = [TOKEN_KEY, FAREWELL_KEY].map((key) => sessionStorage.getItem(key));
  sessionStorage.removeItem(FAREWELL_KEY);
  if (token === null) return farewell ? JSON.parse(farewell) : null;
  return signIn(token).then(() => null, errorOf);
}
