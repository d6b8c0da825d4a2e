// Calls the server. Every error that leaves here is a plain sentence that says what to do.

import { $ } from "./dom.js";

const UNREACHABLE = "The server cannot be reached. Check that it is running, and try again.";
const LOST = "The connection to the server was lost. Check that it is running, and retry.";

/** The server turned the request down, and began no answer. */
export class Refusal extends Error {}

export const needsKey = () => !$("key-row").hidden;

async function call(path, options = {}) {
  const key = $("key").value.trim();
  // A header holds bytes, and the server hashes a key's UTF-8.
  const bearer = String.fromCharCode(...new TextEncoder().encode(`Bearer ${key}`));
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: bearer }) };
  const response = await fetch(path, { ...options, headers }).catch(unlessStopped(UNREACHABLE));
  if (response.ok) return response;
  if (response.status === 401) {
    $("key-row").hidden = false;
    const cause = key ? "The server does not accept this API key." : "This server needs an API key.";
    throw new Refusal(`${cause} Enter the one that its operator gave you.`);
  }
  const { error } = await response.json().catch(() => ({}));
  throw error?.message ? new Refusal(sentence(error)) : new Error(UNREACHABLE);
}

function sentence({ message, code }) {
  const advice = code === "context_length_exceeded" ? " Shorten the text, or lower the token limit." : "";
  return `The server says: ${message}.${advice}`;
}

const unlessStopped = (message) => (error) => {
  throw error.name === "AbortError" ? error : new Error(message);
};

export async function modelNames(signal) {
  const { data } = await (await call("v1/models", { signal })).json().catch(unlessStopped(UNREACHABLE));
  return data.map(({ id }) => id);
}

export async function* stream({ path, body }, signal) {
  // Without `realtime`, a fast model's steps would be joined into a frame every tenth of a second.
  const live = "messages" in body ? { stream: true, diffusing: true, realtime: true } : { stream: true };
  const response = await call(path, { method: "POST", body: JSON.stringify({ ...body, ...live }), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { value, done } = await reader.read().catch(unlessStopped(LOST));
    if (done) throw new Error(LOST);
    const blocks = (unread + value).split("\n\n");
    unread = blocks.pop();
    for (const block of blocks) {
      if (block.startsWith(":")) continue; // A keep-alive.
      const data = block.replace(/^data: /, "");
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(sentence(event.error));
      yield event;
    }
  }
}
