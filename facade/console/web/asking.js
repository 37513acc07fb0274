// Hooks for what a page asks of the member.

import { errorOf } from "./api.js";
import { facility, useIsLive } from "./facility.js";
import { repeat } from "./repeat.js";
import { useEffect, useLayoutEffect, useRef, useState } from "./vendor/hooks.js";

/**
 * The latest answer to `ask` about `inputs`, with its time. It is asked for again when a cue
 * changes, when the link returns after a failure and, while the tab shows, every `everyMs`.
 *
 * After a failure the last answer stays, stale, beside the error. A lasting refusal ends the
 * repeats, because each would add a receipt to the record.
 * @template T
 * @param {() => Promise<T>} ask
 * @param {unknown[]} inputs
 * @param {number} [everyMs]
 * @param {unknown[]} [cues]
 */
export function useAnswer(ask, inputs, everyMs, cues = []) {
  const [state, setState] = useState(/** @type {{inputs: unknown[], answer?: T, at?: number, error?: WireError}} */ ({ inputs }));
  const [round, setRound] = useState(0);
  const reload = () => setRound((round) => round + 1);
  const ownOf = (/** @type {typeof state} */ it) => (it.inputs.every((input, at) => Object.is(input, inputs[at])) ? it : { inputs });
  const [{ answer, at, error }, isLive] = [ownOf(state), useIsLive()];
  useEffect(() => {
    let [isWanted, isFirst, isRefused] = [true, true, false];
    const load = async () => {
      if (isRefused || (document.hidden && !isFirst)) return;
      isFirst = false;
      try {
        const answer = await ask();
        if (isWanted) setState({ inputs, answer, at: Date.now() });
      } catch (thrown) {
        const error = errorOf(thrown);
        isRefused = !error.retryable && /^MHS\.(AUTH|PROTOCOL|DEVICE)\./.test(error.mhs_code);
        if (isWanted) setState((earlier) => ({ ...ownOf(earlier), error }));
      }
    };
    const end = everyMs ? repeat(load, everyMs) : void load();
    return () => {
      isWanted = false;
      end?.();
    };
  }, [...inputs, ...cues, round]);
  const isWhole = useIsWhole();
  useEffect(() => void (isWhole && error && reload()), [isWhole]);
  return { answer, at, error, isStale: answer !== undefined && (error !== undefined || !isLive), reload };
}

/** A hook: whether the page is in touch with a member that has a quorum. */
function useIsWhole() {
  const [isLive, view] = [useIsLive(), facility.use()];
  return isLive && Boolean(view?.hasQuorum);
}

/**
 * Runs what a person asked for, one thing at a time. Its failure is kept until `about`, which
 * describes what it acts on, changes, or until a lost quorum returns.
 * @param {unknown} [about]
 */
export function useAction(about) {
  const [state, setState] = useState(/** @type {{isBusy: boolean, error?: WireError}} */ ({ isBusy: false }));
  const isRunning = useRef(false);
  /** @param {() => Promise<unknown>} work */
  async function run(work) {
    if (isRunning.current) return;
    isRunning.current = true;
    setState({ isBusy: true });
    const error = await work().then(() => undefined, errorOf);
    isRunning.current = false;
    setState({ isBusy: false, error });
  }
  const forget = () => setState((state) => (state.error ? { isBusy: state.isBusy } : state));
  const isWhole = useIsWhole();
  useLayoutEffect(() => void (state.error && forget()), [about]);
  useLayoutEffect(() => void (isWhole && state.error?.retryable && forget()), [isWhole]);
  return { ...state, run, forget };
}

/** The browser's time, with a new rendering every second. */
export function useNow() {
  const [, setNow] = useState(0);
  useEffect(() => {
    const timer = setInterval(() => setNow(Date.now()), 1000);
    return () => clearInterval(timer);
  }, []);
  return Date.now();
}
