// Shows one answer as it arrives. `record` is plain data, from which a reload shows it again.

import { element, fromTemplate, say } from "./dom.js";

const ENDINGS = {
  length: "The answer reached the token limit.",
  content_filter: "The content filter stopped this turn, so it is left out of the conversation.",
};

export const newRecord = (label) => ({ label, text: "", reasoning: "", rungs: [] });

export const hasText = ({ text, reasoning }) => Boolean(text || reasoning);

export function tokensPerSecond({ denoising, seconds }) {
  return Object.values(denoising.tokens_by_quality).reduce((sum, count) => sum + count, 0) / seconds;
}

export class AnswerView {
  constructor(record, { mode, question, suffix }) {
    Object.assign(this, { record, root: fromTemplate("answer"), frames: [] });
    say(this.part("label"), record.label ?? "");
    if (mode === "infill") {
      this.part("before").textContent = question;
      this.part("after").textContent = suffix;
    }
    this.addReplay();
    this.show();
  }

  part(name) {
    return this.root.querySelector(`.${name}`);
  }

  start() {
    this.started = performance.now();
    this.root.setAttribute("aria-busy", "true");
    this.part("working").hidden = false;
  }

  take({ choices: [choice], diffusion_meta: meta, denoising, truncated_messages: dropped }) {
    const { record } = this;
    record.seconds = (performance.now() - this.started) / 1000;
    record.reasoning += choice.delta?.reasoning ?? "";
    record.text += choice.text ?? "";
    if (meta) {
      // The server counts code points, which a JavaScript string's indices do not.
      const characters = [...choice.delta.content];
      this.frames.push({ characters, settled: meta.settled, masks: meta.masks });
      Object.assign(record, { text: characters.slice(0, meta.settled).join(""), rungs: meta.rungs });
    }
    if (hasText(record)) record.firstToken ??= record.seconds;
    Object.assign(record, { dropped, denoising, reason: choice.finish_reason, schemaError: choice.schema_error });
    this.part("working").hidden = Boolean(record.text);
    this.show(this.frames.length - 1);
    if (meta) this.part("stats").textContent = `${meta.steps} steps · ${record.seconds.toFixed(2)} s`;
  }

  end() {
    this.root.removeAttribute("aria-busy");
    this.part("working").hidden = true;
    this.show();
    const last = this.frames.length - 1;
    Object.assign(this.part("replay"), { max: last, value: last });
    this.part("replaying").hidden = last < 1 || !this.record.reason;
  }

  /** Without a frame's index, it shows the settled text alone. */
  show(index = -1) {
    const { text, reasoning, denoising } = this.record;
    this.part("reasoning").textContent = reasoning;
    this.root.querySelector("details").hidden = !reasoning;
    const whole = [...text];
    const { characters, settled, masks = [] } = this.frames[index] ?? { characters: whole, settled: whole.length };
    const old = index < 0 ? settled : (this.frames[index - 1]?.settled ?? 0);
    this.part("settled").replaceChildren(...this.byRung(characters.slice(0, old)));
    this.part("fresh").textContent = characters.slice(old, settled).join("");
    this.part("draft").replaceChildren(...withMasks(characters, settled, masks));
    this.part("stats").textContent = "";
    if (denoising) this.showResult();
  }

  byRung(characters) {
    const spans = this.record.rungs.map(([rung, length]) =>
      Object.assign(element("span", rung, characters.splice(0, length).join("")), { title: rung }),
    );
    return [...spans, characters.join("")];
  }

  showResult() {
    const { text, reason, dropped, seconds, firstToken, denoising, schemaError } = this.record;
    const { steps, tokens_per_step, tokens_by_quality, deadline_met } = denoising;
    const counts = Object.entries(tokens_by_quality);
    const bars = counts.map(([rung, count]) => element("span", rung, `${rung} ${count}`));
    bars.forEach((bar, at) => (bar.style.flexGrow = counts[at][1]));
    this.part("rungs").replaceChildren(...bars);
    const figures = [
      firstToken !== undefined && `first token ${firstToken.toFixed(2)} s`,
      `${tokensPerSecond(this.record).toFixed(0)} tokens a second`,
      `${steps} steps`,
      `${tokens_per_step.toFixed(2)} tokens a step`,
      `${seconds.toFixed(2)} s`,
      { true: "deadline met", false: "deadline missed" }[deadline_met],
    ];
    this.part("stats").textContent = figures.filter(Boolean).join(" · ");
    this.part("stats").classList.toggle("late", deadline_met === false);
    const notices = [
      dropped && `The chat is longer than the model's context, so its ${dropped} oldest messages were left out.`,
      ENDINGS[reason] ?? (!text.trim() && "The model gave an empty answer."),
    ];
    this.part("notice").textContent = notices.filter(Boolean).join(" ");
    say(this.part("invalid"), schemaError ? `The schema is not met: ${schemaError}.` : "");
  }

  addReplay() {
    const [slider, text] = [this.part("replay"), this.part("text")];
    // Under a pointer the thumb moves freely, and not from frame to frame.
    slider.addEventListener("pointerdown", () => (slider.step = "any"));
    slider.addEventListener("keydown", () => (slider.step = 1));
    slider.addEventListener("input", () => {
      const index = Math.round(slider.value);
      const isLast = index === this.frames.length - 1;
      // The text keeps its height, or the slider below it would move away from the hand.
      const height = isLast ? "" : text.style.height || `${text.getBoundingClientRect().height}px`;
      Object.assign(text.style, { height, overflowY: isLast ? "" : "auto" });
      this.show(isLast ? -1 : index);
    });
  }
}

/** The text from `start` on. Each mask is a box around its guess. */
function withMasks(characters, start, masks) {
  const text = (from, to) => characters.slice(from, to).join("");
  const parts = masks.flatMap(([from, to], at) => [
    text(masks[at - 1]?.[1] ?? start, from),
    element("span", "mask", text(from, to)),
  ]);
  return [...parts, text(masks.at(-1)?.[1] ?? start)];
}
