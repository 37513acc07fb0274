import { call } from "../api.js";
import { useAnswer } from "../asking.js";
import { announce } from "../notices.js";
import { listed } from "../text.js";

const EVERY_MS = 5000;

/**
 * A hook: one of the cluster's lists, and a way to change it.
 * @param {"leases" | "grants" | "tokens"} name
 */
export function useList(name) {
  const asked = useAnswer(() => call(`x-fabric.${name}.list`), [], EVERY_MS);
  const { answer, reload } = asked;
  return {
    entries: /** @type {Record<string, any[]> | undefined} */ (answer)?.[name],
    asked,
    /** @type {(verb: string, params: Fields) => Promise<any>} */
    change: (verb, params) => call(/** @type {Method} */ (`x-fabric.${name}.${verb}`), params).finally(reload),
  };
}

/** @type {(change: string, benches: string[]) => void} */
export function tellOfPending(change, benches) {
  if (benches.length) announce("warn", `When ${change}, ${listed(benches)} could not be told. Work there may have gone on.`);
}
