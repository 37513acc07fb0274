// Hooks for what a page asks of the member.

import { errorOf } from "./api.js";
import { repeat } from "./repeat.js";
import { useEffect, useRef, useState } from "./vendor/hooks.js";

/**
 * The latest answer to `ask`, which is asked again when `inputs` change and, while the tab
 * shows, every `everyMs`. After a failure the last answer stays, beside the error. A lasting
 * refusal ends the repeats, because each would add a receipt to the record.
 * @template T
 * @param {() => Promise<T>} ask
 * @param {unknown[]} inputs
 * @param {number} [everyMs]
 */
export function useAnswer(ask, inputs, everyMs) {
  const [state, setState] = useState(/** @type {{answer?: T, error?: WireError}} */ ({}));
  const [round, setRound] = useState(0);
  useEffect(() => {
    let [isWanted, isFirst, isRefused] = [true, true, false];
    const load = async () => {
      if (isRefused || (document.hidden && !isFirst)) return;
      isFirst = false;
      try {
        const answer = await ask();
        if (isWanted) setState({ answer });
      } catch (thrown) {
        const error = errorOf(thrown);
        isRefused = !error.retryable && /^MHS\.(AUTH|PROTOCOL|DEVICE)\./.test(error.mhs_code);
        if (isWanted) setState(({ answer }) => ({ answer, error }));
      }
    };
    const end = everyMs ? repeat(load, everyMs) : void load();
    return () => {
      isWanted = false;
      end?.();
    };
  }, [...inputs, round]);
  return { ...state, reload: () => setRound((round) => round + 1) };
}

/** Runs what a person asked for, one thing at a time, and keeps its failure. */
export function useAction() {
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
  return { ...state, run };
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
