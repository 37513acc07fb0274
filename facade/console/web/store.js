// State that outlives a page.

import { useLayoutEffect, useState } from "./vendor/hooks.js";

/** @template T */
export class Store {
  /** @type {Set<(value: T) => void>} */
  #watchers = new Set();

  /** @param {T} value */
  constructor(value) {
    this.value = value;
  }

  /** @param {T} value */
  set(value) {
    this.value = value;
    for (const watcher of this.#watchers) watcher(value);
  }

  /** A hook: the value, and a new rendering whenever it changes. */
  use() {
    const [, show] = useState(this.value);
    useLayoutEffect(() => {
      this.#watchers.add(show);
      show(this.value);
      return () => void this.#watchers.delete(show);
    }, [this]);
    return this.value;
  }
}
