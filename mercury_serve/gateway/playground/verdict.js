// Sums up a comparison in one sentence: what was gained, and where the answers part.

import { tokensPerSecond } from "./answer.js";

const CLEARLY_FASTER = 1.1;
const QUOTED_SEGMENTS = 8; // Words, and the spaces and marks between them.

const segments = (text) => [...new Intl.Segmenter([], { granularity: "word" }).segment(text.trim())];
const quoted = (parts) => parts.map(({ segment }) => segment).join("").trim().replace(/\s+/g, " ");

/** Speed is in tokens a second, so that a shorter answer does not pass for a faster setting. */
function gain(a, b) {
  const sides = Object.entries({ A: tokensPerSecond(a), B: tokensPerSecond(b) });
  const [[slow, least], [fast, most]] = sides.sort(([, x], [, y]) => x - y);
  if (most / least < CLEARLY_FASTER) return "Neither setting was clearly faster";
  const speeds = `${most.toFixed(0)} tokens a second against ${least.toFixed(0)}`;
  return `${fast} was ${(most / least).toFixed(1)} times as fast as ${slow} (${speeds})`;
}

function parting(a, b) {
  if (a.text.trim() === b.text.trim()) return "both gave the same answer";
  const [first, second] = [a.text, b.text].map(segments);
  const unlike = first.findIndex(({ segment }, at) => segment !== second[at]?.segment);
  const shared = first.slice(0, unlike < 0 ? first.length : unlike);
  const words = shared.filter(({ isWordLike }) => isWordLike).length;
  if (!words) return "the answers differ from the first word";
  const lead = shared.length > QUOTED_SEGMENTS ? "…" : "";
  return `the answers differ after word ${words}, “${lead}${quoted(shared.slice(-QUOTED_SEGMENTS))}”`;
}

/** Returns nothing unless both settings gave an answer. */
export function verdict([a, b]) {
  const answered = (record) => record?.denoising && record.text.trim() && record.reason !== "content_filter";
  return answered(a) && answered(b) ? `${gain(a, b)}, and ${parting(a, b)}.` : "";
}
