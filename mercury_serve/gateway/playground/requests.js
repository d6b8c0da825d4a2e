// Builds the requests of a turn from its mode, the settings and the turns before it.

import { $ } from "./dom.js";
import { deadlineText, pace } from "./settings.js";

/** A cut or filtered answer is not part of the conversation. The filter would refuse every later turn too. */
function messagesOf({ mode, question, answers: [answer], cut }) {
  if (cut || !["chat", "json"].includes(mode) || answer.reason === "content_filter") return [];
  return [
    { role: "user", content: question },
    { role: "assistant", content: answer.text },
  ];
}

function schema() {
  try {
    return JSON.parse($("schema").value);
  } catch (error) {
    throw new Error(`The schema in the settings is not valid JSON: ${error.message}.`);
  }
}

/** Returns one `{label, path, body}`, or two to compare. */
export function requestsFor({ mode, question, suffix }, earlier) {
  const shared = {
    model: $("model").value,
    temperature: Number($("temperature").value),
    max_tokens: Number($("limit").value) || null,
  };
  if (mode === "infill") {
    return [{ path: "v1/completions", body: { ...shared, prompt: question, suffix, ...pace("a") } }];
  }
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  const messages = [...system, ...earlier.flatMap(messagesOf), { role: "user", content: question }];
  const body = { ...shared, messages, truncation: "auto" };
  if (mode === "json") body.response_format = { type: "json_schema", json_schema: { name: "answer", schema: schema() } };
  const path = "v1/chat/completions";
  if (mode !== "compare") return [{ path, body: { ...body, ...pace("a") } }];
  return ["a", "b"].map((side) => {
    const own = pace(side);
    const label = `${side.toUpperCase()}: quality ${own.quality}, deadline ${deadlineText(own.deadline_ms)}`;
    // Neither side may gain from what the other left in the server's caches.
    return { label, path, body: { ...body, ...own, cache_salt: Math.random().toString(36).slice(2) } };
  });
}
