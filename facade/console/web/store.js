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

  /**
   * @param {(value: T) => void} watcher
   * @returns {() => void} Ends the watching.
   */
  watch(watcher) {
    this.#watchers.add(watcher);
    return () => void this.#watchers.delete(watcher);
  }

  /** @returns {Promise<T>} The value that it is next set to. */
  next() {
    return new Promise((resolve) => {
      const end = this.watch((value) => {
        end();
        resolve(value);
      });
    });
  }

  /** A hook: the value, and a new rendering whenever it changes. */
  use() {
    const [, show] = useState(this.value);
    useLayoutEffect(() => {
      show(this.value);
      return this.watch(show);
    }, [this]);
    return this.value;
  }
}
