// A WebSocket on which the present member pushes the answers to some queries, whenever they change.

import { currentToken } from "./api.js";
import { member } from "./members.js";

/** @typedef {import("./api.js").Answers} Answers */

export class Watch {
  #socket;
  #calls;
  #onEnd;
  #isOver = false;
  /** Answers carry the number of their batch in their ids, so those to an earlier one are known. */
  #batch = { number: 0, askedAt: 0, answers: /** @type {Answers | null} */ (null), resolve: () => {} };

  /**
   * @param {Record<string, Fields>} calls The params of each method.
   * @param {(answers: Answers, askedAt: number) => void} onAnswers Called at each sign of life, with all the answers.
   * @param {() => void} onEnd
   */
  constructor(calls, onAnswers, onEnd) {
    this.#calls = calls;
    this.#onEnd = onEnd;
    const url = `${member.value.url.replace("http", "ws")}/x-fabric/v1/watch`;
    this.#socket = new WebSocket(url, ["labfabric.watch.v1", `bearer.${currentToken()}`]);
    this.#socket.onopen = () => this.ask();
    this.#socket.onclose = () => this.end();
    this.#socket.onmessage = ({ data }) => {
      const answers = this.#merge(JSON.parse(data));
      if (!answers) return;
      this.#batch.resolve();
      onAnswers(answers, this.#batch.askedAt);
    };
  }

  get isOpen() {
    return this.#socket.readyState === WebSocket.OPEN;
  }

  /** @returns {Promise<void>} It resolves with answers from after this moment, or when the watch ends. */
  ask() {
    const { number, resolve: resolveEarlier } = this.#batch;
    const requests = Object.entries(this.#calls).map(([method, params]) => ({ jsonrpc: "2.0", id: `${number + 1} ${method}`, method, params }));
    this.#socket.send(JSON.stringify(requests));
    const askedAt = Date.now();
    const answered = new Promise((resolve) => (this.#batch = { number: number + 1, askedAt, answers: null, resolve: () => resolve(null) }));
    return answered.then(resolveEarlier);
  }

  /** @type {(news: {id: string}[] | object) => Answers | null} Null until the latest batch has been answered. */
  #merge(news) {
    // Anything but a list is a refusal, after which the member hangs up.
    if (!Array.isArray(news)) return null;
    for (const answer of news) {
      const [number, method] = answer.id.split(" ");
      if (Number(number) === this.#batch.number) (this.#batch.answers ??= {})[method] = answer;
    }
    return this.#batch.answers;
  }

  end() {
    if (this.#isOver) return;
    this.#isOver = true;
    this.#socket.close();
    this.#batch.resolve();
    this.#onEnd();
  }
}
