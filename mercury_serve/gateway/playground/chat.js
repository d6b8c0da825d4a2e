// The turns of the chat. A turn is `{mode, question, suffix, answers, cut}`, and `cut` says why it is unfinished.

import { AnswerView, newRecord } from "./answer.js";
import { stream } from "./api.js";
import { $, fromTemplate } from "./dom.js";
import { requestsFor } from "./requests.js";
import { refreshModels } from "./settings.js";
import { tab } from "./storage.js";

const NEAR_THE_END = 60; // In pixels.

export class Chat {
  /** `onRetry` is called with a cut turn. */
  constructor(onRetry) {
    Object.assign(this, { onRetry, turns: tab.read("chat") ?? [], sections: new WeakMap() });
    this.turns.forEach((turn) => this.draw(turn));
    $("chat").scrollTop = $("chat").scrollHeight;
    addEventListener("pagehide", () => this.save());
  }

  save() {
    return tab.write("chat", this.turns);
  }

  add(turn) {
    this.turns.push(turn);
    this.draw(turn);
    $("chat").scrollTop = $("chat").scrollHeight;
  }

  remove(turns) {
    turns.forEach((turn) => this.sections.get(turn).remove());
    this.turns = this.turns.filter((turn) => !turns.includes(turn));
    this.save();
  }

  requestsOf(turn) {
    const at = this.turns.indexOf(turn);
    return requestsFor(turn, at < 0 ? this.turns : this.turns.slice(0, at));
  }

  /** Compare's two requests run one after the other, so that neither slows the other. */
  async answer(turn, signal) {
    const log = $("chat");
    let views = this.draw(Object.assign(turn, { answers: [newRecord()], cut: "" }));
    views[0].start();
    turn.cut = "The page was closed before the answer ended.";
    this.save();
    try {
      await refreshModels();
      const requests = this.requestsOf(turn);
      turn.answers = requests.map(({ label }) => newRecord(label));
      views = this.draw(turn, false);
      for (const [at, view] of views.entries()) {
        view.start();
        for await (const event of stream(requests[at], signal)) {
          const follows = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_THE_END;
          view.take(event);
          if (follows) log.scrollTop = log.scrollHeight;
        }
        view.end();
      }
      turn.cut = "";
    } catch (error) {
      turn.cut = signal.aborted ? "You stopped this answer." : "This answer was cut off.";
      if (!signal.aborted) throw error;
    } finally {
      views.forEach((view) => view.end());
      this.markCut(turn);
    }
  }

  draw(turn, showsCut = true) {
    const section = fromTemplate("turn");
    const around = turn.mode === "infill" ? [turn.question, turn.suffix] : [];
    const views = turn.answers.map((record) => new AnswerView(record, ...around));
    section.className = turn.mode;
    section.querySelector(".user").textContent = turn.question;
    section.querySelector(".answers").append(...views.map(({ root }) => root));
    section.querySelector(".cut button").addEventListener("click", () => this.onRetry(turn));
    if (this.sections.has(turn)) this.sections.get(turn).replaceWith(section);
    else $("chat").append(section);
    this.sections.set(turn, section);
    if (showsCut) this.markCut(turn);
    return views;
  }

  markCut(turn) {
    const mark = this.sections.get(turn).querySelector(".cut");
    mark.hidden = !turn.cut;
    mark.firstElementChild.textContent = `${turn.cut} It is not part of the conversation.`;
  }
}
