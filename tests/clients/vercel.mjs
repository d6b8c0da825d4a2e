// Two turns of a conversation with a tool. The second sends the first back as item references.
import { createOpenAI } from "@ai-sdk/openai";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [baseURL, question, result] = process.argv.slice(2);
const model = createOpenAI({ baseURL, apiKey: "unused" })("tiny");
const tools = { order_status: tool({ inputSchema: z.object({ number: z.int() }), execute: () => result }) };
const messages = [];
for (const content of [question, "Thanks"]) {
  messages.push({ role: "user", content });
  const answer = streamText({ model, tools, messages, stopWhen: stepCountIs(3), maxRetries: 0 });
  console.log(await answer.text);
  messages.push(...(await answer.response).messages);
}
