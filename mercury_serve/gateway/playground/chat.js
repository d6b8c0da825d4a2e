// The turns of the chat. A turn is `{mode, question, suffix, answers, cut}`, and `cut` says why it is unfinished.

import { AnswerView, hasText, newRecord } from "./answer.js";
import { Refusal, stream } from "./api.js";
import { $, fromTemplate, say } from "./dom.js";
import { requestsFor } from "./requests.js";
import { follow, whileFollowing } from "./scroll.js";
import { refreshModels } from "./settings.js";
import { tab } from "./storage.js";
import { verdict } from "./verdict.js";

function whyCut(turn, error, signal) {
  if (signal.aborted) return "You stopped this answer.";
  if (turn.answers.some(hasText)) return "This answer was cut off.";
  return error instanceof Refusal ? "The server refused this message." : "This message got no answer.";
}

export class Chat {
  /** `onRetry` is called with a cut turn. */
  constructor(onRetry) {
    Object.assign(this, { onRetry, turns: tab.read("chat") ?? [], sections: new WeakMap() });
    this.turns.forEach((turn) => this.draw(turn));
    addEventListener("pagehide", () => this.save());
  }

  save() {
    return tab.write("chat", this.turns);
  }

  add(turn) {
    this.turns.push(Object.assign(turn, { answers: [newRecord()] }));
    this.draw(turn);
  }

  remove(turns) {
    turns.forEach((turn) => this.sections.get(turn).remove());
    this.turns = this.turns.filter((turn) => !turns.includes(turn));
    this.save();
  }

  /** Returns the requests that ask a turn's question in `mode`, at the present settings. */
  requestsOf(turn, mode = turn.mode) {
    const at = this.turns.indexOf(turn);
    return requestsFor({ ...turn, mode }, at < 0 ? this.turns : this.turns.slice(0, at));
  }

  async answer(turn, signal) {
    const { answers: earlier, cut: earlierCut } = turn;
    turn.cut = "The page was closed before the answer ended.";
    this.save();
    this.part(turn, "cut").hidden = true;
    const [waiting] = this.showAnswers(turn);
    waiting.start();
    follow(this.sections.get(turn));
    try {
      await refreshModels(signal);
      await this.receive(turn, signal);
      turn.cut = "";
    } catch (error) {
      turn.cut = (turn.answers === earlier && earlierCut) || whyCut(turn, error, signal);
      if (!signal.aborted) throw error;
    } finally {
      whileFollowing(() => waiting.end());
      whileFollowing(() => this.showEnding(turn), this.sections.get(turn));
      if (signal.aborted) follow(this.sections.get(turn));
    }
  }

  /** Compare's two requests run one after the other, so that neither slows the other. */
  async receive(turn, signal) {
    const requests = this.requestsOf(turn);
    const records = requests.map(({ label }) => newRecord(label));
    const views = records.map((record) => new AnswerView(record, turn));
    const replaceEarlier = () => {
      if (turn.answers === records) return;
      turn.answers = records;
      this.showAnswers(turn, views);
      follow(views[0].root);
    };
    // What an earlier try wrote stays until there is something to put in its place.
    if (!turn.answers.some(hasText)) replaceEarlier();
    for (const [at, view] of views.entries()) {
      whileFollowing(() => view.start(), view.root.isConnected ? view.root : undefined);
      try {
        for await (const event of stream(requests[at], signal)) {
          whileFollowing(() => view.take(event));
          if (hasText(view.record) || view.record.reason) replaceEarlier();
        }
      } finally {
        whileFollowing(() => view.end());
      }
    }
  }

  part(turn, name) {
    return this.sections.get(turn).querySelector(`:scope > .${name}`);
  }

  draw(turn) {
    const section = fromTemplate("turn");
    this.sections.set(turn, section);
    section.className = turn.mode;
    this.part(turn, "user").textContent = turn.question;
    this.part(turn, "cut").querySelector("button").addEventListener("click", () => this.onRetry(turn));
    this.showAnswers(turn);
    this.showEnding(turn);
    $("chat").append(section);
    follow(section);
  }

  showAnswers(turn, views = turn.answers.map((record) => new AnswerView(record, turn))) {
    this.part(turn, "answers").replaceChildren(...views.map(({ root }) => root));
    return views;
  }

  showEnding(turn) {
    say(this.part(turn, "verdict"), turn.cut ? "" : verdict(turn.answers));
    this.part(turn, "cut").hidden = !turn.cut;
    this.part(turn, "cut").firstElementChild.textContent = `${turn.cut} It is not part of the conversation.`;
  }
}
