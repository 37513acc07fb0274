/**
 * Runs `work` now, and again `pauseMs` after each run has ended, so that runs never pile up.
 * @param {() => Promise<unknown>} work
 * @param {number} pauseMs
 * @returns {() => void} Ends it.
 */
export function repeat(work, pauseMs) {
  let [timer, isOver] = [0, false];
  const run = () =>
    work().finally(() => {
      if (!isOver) timer = setTimeout(run, pauseMs);
    });
  run();
  return () => {
    isOver = true;
    clearTimeout(timer);
  };
}

export const pause = (/** @type {number} */ ms) => new Promise((resume) => setTimeout(resume, ms));
