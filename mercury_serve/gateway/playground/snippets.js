// Writes a request as a curl command or a Python program. Neither holds the key.

import { needsKey } from "./api.js";
import { $, say } from "./dom.js";

const OPENAI_FIELDS = ["model", "messages", "prompt", "suffix", "temperature", "max_tokens", "response_format"];
const SCHEMA_CHECK = ['if fault := getattr(reply.choices[0], "schema_error", None):', "    raise SystemExit(fault)"];
const KEY_ADVICE = "The code does not hold your API key. Before you run it, put the key in the variable MERCURY_API_KEY.";

const given = (body) => Object.entries(body).filter(([name, value]) => value !== null && name !== "cache_salt");
const urlOf = (path) => new URL(path, location.href).href;
const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function asCurl(requests) {
  const command = ({ path, body }) => [
    `curl ${quoted(urlOf(path))}`,
    ...(needsKey() ? ['--header "Authorization: Bearer $MERCURY_API_KEY"'] : []),
    "--header 'Content-Type: application/json'",
    `--data ${quoted(JSON.stringify(Object.fromEntries(given(body)), null, 2))}`,
  ];
  return requests.map((request) => command(request).join(" \\\n  ")).join("\n\n");
}

function literal(value) {
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (value === null || typeof value === "boolean") return { true: "True", false: "False", null: "None" }[value];
  if (typeof value !== "object") return JSON.stringify(value);
  const pairs = Object.entries(value).map((pair) => pair.map(literal).join(": "));
  return `{${pairs.join(", ")}}`;
}

export function asPython(requests) {
  const call = ({ body }) => {
    const standard = given(body).filter(([name]) => OPENAI_FIELDS.includes(name));
    const extra = Object.fromEntries(given(body).filter(([name]) => !OPENAI_FIELDS.includes(name)));
    return [
      `reply = client.${body.messages ? "chat." : ""}completions.create(`,
      ...[...standard, ["extra_body", extra]].map(([name, value]) => `    ${name}=${literal(value)},`),
      ")",
      `print(reply.choices[0].${body.messages ? "message.content" : "text"})`,
      ...(body.response_format ? SCHEMA_CHECK : []),
    ];
  };
  const key = needsKey() ? 'os.environ["MERCURY_API_KEY"]' : 'os.getenv("MERCURY_API_KEY", "unused")';
  const client = `client = OpenAI(base_url=${literal(urlOf("v1"))}, api_key=${key})`;
  return ["import os", "", "from openai import OpenAI", "", client, ...requests.flatMap(call), ""].join("\n");
}

/** A page on plain HTTP has no clipboard, so the code is shown selected too. */
export async function offer(code, source) {
  const [status, box] = ["[role=status]", "textarea"].map((selector) => $("snippet").querySelector(selector));
  $("source").textContent = source;
  say($("key-advice"), needsKey() ? KEY_ADVICE : "");
  box.value = code;
  $("snippet").showModal();
  box.select();
  try {
    await navigator.clipboard.writeText(code);
    status.textContent = "It is now on your clipboard.";
  } catch {
    status.textContent = "It is selected, for you to copy.";
  }
}
