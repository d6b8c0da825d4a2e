// Connects the message box and the buttons to the chat.

import { Chat } from "./chat.js";
import { $, say } from "./dom.js";
import { whileFollowing } from "./scroll.js";
import { refreshModels, startSettings } from "./settings.js";
import { asCurl, asPython, offer } from "./snippets.js";
import { tab } from "./storage.js";

const MODEL_POLL_MS = 5000;
const BOXES = ["message", "suffix"];
const EXAMPLE = { question: "The capital of France is", suffix: "." };

startSettings();
const chat = new Chat(answer);
let answering = null;
let connectionError = "";

const showError = (message) => whileFollowing(() => say($("error"), message));

function typedTurn() {
  const mode = $("mode").value;
  return { mode, question: $("message").value, suffix: mode === "infill" ? $("suffix").value : "" };
}

const isBlank = ({ question, suffix }) => !(question + suffix).trim();

function setAnswering(controller) {
  answering = controller;
  // A disabled button would drop the focus, and one that took Send's place would take a double click.
  $("send").setAttribute("aria-disabled", Boolean(controller));
  $("stop").setAttribute("aria-disabled", !controller);
}

async function answer(turn, isNew = false) {
  if (answering) return;
  $("message").focus();
  showError("");
  setAnswering(new AbortController());
  try {
    await chat.answer(turn, answering.signal);
  } catch (error) {
    showError(error.message);
    // A refused message goes back to be edited, unless the user has typed another since.
    if (isNew && !turn.answers.some(({ seconds }) => seconds) && isBlank(typedTurn())) {
      chat.remove([turn]);
      $("message").value = turn.question;
      $("suffix").value ||= turn.suffix;
    }
  }
  setAnswering(null);
  if (!chat.save()) showError("The browser cannot store this chat, so a reload will lose its newest turns.");
}

async function followModels() {
  const before = connectionError;
  connectionError = await refreshModels(AbortSignal.timeout(MODEL_POLL_MS)).then(() => "", ({ message }) => message);
  if (connectionError !== before && (connectionError || $("error").textContent === before)) showError(connectionError);
}

/** Returns the turn to copy in this mode, and the words that tell the user which it is. */
function turnToCopy(typed) {
  if (!isBlank(typed)) return [typed, "This is the request for the text that you are typing"];
  const last = chat.turns.findLast(({ mode }) => (mode === "infill") === (typed.mode === "infill"));
  if (last) return [last, "The box is empty, so this is the request for your last message"];
  return [EXAMPLE, "The box is empty, so this is an example request"];
}

async function copy(write) {
  if (!$("model").value) await followModels();
  const typed = typedTurn();
  const [turn, which] = turnToCopy(typed);
  const source = `${which}, in ${$("mode").selectedOptions[0].text} mode.`;
  try {
    offer(write(chat.requestsOf(turn, typed.mode)), source);
  } catch (error) {
    showError(error.message);
  }
}

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  $("message").focus();
  const turn = typedTurn();
  if (answering || isBlank(turn)) return;
  $("message").value = "";
  if (turn.mode === "infill") $("suffix").value = "";
  chat.add(turn);
  answer(turn, true);
});
$("composer").addEventListener("keydown", (event) => {
  // Code has many lines, so an infill is sent with Ctrl and Enter.
  const sends = $("mode").value === "infill" ? event.ctrlKey || event.metaKey : !event.shiftKey;
  if (event.key !== "Enter" || !sends || event.isComposing || !BOXES.includes(event.target.id)) return;
  event.preventDefault();
  $("composer").requestSubmit();
});
$("stop").addEventListener("click", () => {
  answering?.abort();
  $("message").focus();
});
$("clear").addEventListener("click", () => {
  answering?.abort();
  chat.remove(chat.turns);
  showError("");
  $("message").focus();
});
$("as-curl").addEventListener("click", () => copy(asCurl));
$("as-python").addEventListener("click", () => copy(asPython));
$("key").addEventListener("change", followModels);

for (const id of BOXES) $(id).value = tab.read(id) ?? "";
addEventListener("pagehide", () => BOXES.forEach((id) => tab.write(id, $(id).value)));
setInterval(() => document.hidden || followModels(), MODEL_POLL_MS);
followModels();
