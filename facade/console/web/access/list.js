import { call } from "../api.js";
import { useAnswer } from "../asking.js";

const EVERY_MS = 5000;

/**
 * A hook: one of the cluster's lists, and a way to change it.
 * @param {"leases" | "grants" | "tokens"} name
 */
export function useList(name) {
  const { answer, error, reload } = useAnswer(() => call(`x-fabric.${name}.list`), [], EVERY_MS);
  return {
    entries: /** @type {Record<string, any[]> | undefined} */ (answer)?.[name],
    error,
    /** @type {(verb: string, params: Fields) => Promise<any>} */
    change: (verb, params) => call(/** @type {Method} */ (`x-fabric.${name}.${verb}`), params).finally(reload),
  };
}
