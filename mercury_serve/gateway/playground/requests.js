// Builds the requests of a turn from its mode, the settings and the turns before it.

import { $ } from "./dom.js";
import { deadlineText, pace } from "./settings.js";

/** The modes whose turns each mode sends on. A model copies what it has said, be it JSON or the answer to compare. */
const REMEMBERED = { chat: ["chat"], json: ["chat", "json"], compare: [] };
/** The keys under which the APIs' requests and tools hold a schema. None is a keyword of JSON Schema. */
const WRAPPERS = ["response_format", "json_schema", "schema", "function", "parameters", "input_schema"];

/** A cut or filtered answer is not part of the conversation. The filter would refuse every later turn too. */
function messagesOf({ question, answers: [answer], cut }) {
  if (cut || answer.reason === "content_filter" || answer.schemaError) return [];
  return [
    { role: "user", content: question },
    { role: "assistant", content: answer.text },
  ];
}

const isObject = (value) => value?.constructor === Object;

function unwrapped(given, strict) {
  const wrapper = "properties" in given ? undefined : WRAPPERS.find((key) => isObject(given[key]));
  return wrapper ? unwrapped(given[wrapper], given.strict ?? strict) : { schema: given, strict };
}

function responseFormat() {
  let given;
  try {
    given = JSON.parse($("schema").value);
  } catch (error) {
    throw new Error(`The schema in the settings is not valid JSON: ${error.message}.`);
  }
  if (!isObject(given)) throw new Error("The schema in the settings must be a JSON object.");
  const { schema, strict } = unwrapped(given);
  return { type: "json_schema", json_schema: { name: "answer", schema, ...(strict && { strict }) } };
}

function tokenLimit() {
  const { validity, value } = $("limit");
  if (!validity.valid) throw new Error("The token limit must be a whole number of 1 or more, or empty for none.");
  return value ? Number(value) : null;
}

function compared(path, body) {
  const paces = { A: pace("a"), B: pace("b") };
  // With one seed, chance does not pass for a difference between the settings.
  const seed = body.temperature ? Math.floor(Math.random() * 2 ** 31) : null;
  return Object.entries(paces).map(([side, own]) => {
    const floorMatters = own.deadline_ms || paces.A.min_quality !== paces.B.min_quality;
    const floor = floorMatters ? `, lowest quality ${own.min_quality}` : "";
    const label = `${side}: quality ${own.quality}, deadline ${deadlineText(own.deadline_ms)}${floor}`;
    // Neither side may gain from what the other left in the server's caches.
    return { label, path, body: { ...body, ...own, seed, cache_salt: Math.random().toString(36).slice(2) } };
  });
}

/** Returns one `{label, path, body}`, or two to compare. JSON and infills are always written at full quality. */
export function requestsFor({ mode, question, suffix }, earlier) {
  const shared = {
    model: $("model").value,
    temperature: Number($("temperature").value),
    max_tokens: tokenLimit(),
    deadline_ms: pace("a").deadline_ms,
  };
  if (mode === "infill") return [{ path: "v1/completions", body: { ...shared, prompt: question, suffix } }];
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  const history = earlier.filter((turn) => REMEMBERED[mode].includes(turn.mode)).flatMap(messagesOf);
  const messages = [...system, ...history, { role: "user", content: question }];
  const [path, body] = ["v1/chat/completions", { ...shared, messages, truncation: "auto" }];
  if (mode === "compare") return compared(path, body);
  return [{ path, body: { ...body, ...(mode === "json" ? { response_format: responseFormat() } : pace("a")) } }];
}
