// Text from the user or the model only ever reaches the page through `textContent`.

const RUNGS = ["instant", "low", "medium", "high"];
const DEADLINES_MS = [100, 200, 300, 500, 750, 1000, 1500, 2000, 3000, 5000, 10000, 30000, null];

const $ = (id) => document.getElementById(id);
const history = [];
let answering = null;

function element(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function showError(message) {
  Object.assign($("error"), { textContent: message, hidden: !message });
}

function settings() {
  return {
    model: $("model").value,
    deadline_ms: DEADLINES_MS[$("deadline").value],
    quality: RUNGS[$("quality").value],
    min_quality: RUNGS[Math.min($("floor").value, $("quality").value)],
    temperature: Number($("temperature").value),
    max_tokens: Number($("limit").value) || null,
  };
}

function showSettings() {
  const { deadline_ms, quality, min_quality, temperature } = settings();
  const deadline = deadline_ms ? `${deadline_ms / 1000} s` : "none";
  for (const [id, text] of Object.entries({ deadline, quality, floor: min_quality, temperature })) {
    $(`${id}-shown`).textContent = text;
    $(id).setAttribute("aria-valuetext", text);
  }
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if ($("key").value) headers.Authorization = `Bearer ${$("key").value.trim()}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) $("key-row").hidden = false;
  const body = await response.json().catch(() => ({}));
  throw new Error(body.error?.message ?? `the server answered ${response.status}`);
}

async function listModels() {
  const { data } = await (await call("v1/chat/completions/models")).json();
  $("model").replaceChildren(...data.map(({ id }) => new Option(id, id)));
  showError(data.length ? "" : "none of this server's models has a chat template");
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the answer was cut off");
    const blocks = (unread + value).split("\n\n");
    unread = blocks.pop();
    for (const block of blocks) {
      if (block.startsWith(":")) continue;  // A keep-alive.
      const data = block.replace(/^data: /, "");
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

class AnswerView {
  constructor() {
    this.root = $("answer").content.firstElementChild.cloneNode(true);
    this.frames = [];
    this.started = performance.now();
    this.part("replay").addEventListener("input", ({ target }) => this.draw(Number(target.value)));
  }

  part(name) {
    return this.root.querySelector(`.${name}`);
  }

  get settled() {
    const last = this.frames.at(-1);
    return last ? last.characters.slice(0, last.settled).join("") : "";
  }

  get seconds() {
    return `${((performance.now() - this.started) / 1000).toFixed(2)} s`;
  }

  take({ choices: [choice], diffusion_meta: meta, denoising }) {
    if (choice.delta.reasoning) {
      this.part("reasoning").textContent += choice.delta.reasoning;
      this.root.querySelector("details").hidden = false;
    }
    if (meta) {
      // The server counts code points, which a JavaScript string's indices do not.
      this.frames.push({ ...meta, characters: [...choice.delta.content] });
      this.draw(this.frames.length - 1);
      this.part("stats").textContent = `${meta.steps} steps · ${this.seconds}`;
    }
    if (denoising) this.finish(choice.finish_reason, denoising);
  }

  draw(index) {
    const { characters, settled, diffusion_progress } = this.frames[index];
    const before = diffusion_progress ? settled : (this.frames[index - 1]?.settled ?? 0);
    this.part("settled").textContent = characters.slice(0, before).join("");
    this.part("fresh").textContent = characters.slice(before, settled).join("");
    this.part("draft").textContent = characters.slice(settled).join("");
  }

  finish(reason, { steps, tokens_per_step, steps_by_quality, deadline_met }) {
    for (const [rung, count] of Object.entries(steps_by_quality)) {
      const bar = element("span", rung, `${rung} ${count}`);
      bar.style.flexGrow = count;
      this.part("rungs").append(bar);
    }
    const notes = [
      `${steps} steps`,
      `${tokens_per_step.toFixed(2)} tokens a step`,
      this.seconds,
      { true: "deadline met", false: "deadline missed" }[deadline_met],
      { length: "cut at the token limit", content_filter: "stopped by the content filter" }[reason],
    ];
    this.part("stats").textContent = notes.filter(Boolean).join(" · ");
    this.part("stats").classList.toggle("late", deadline_met === false);
    this.wasFiltered = reason === "content_filter";
    const last = this.frames.length - 1;
    Object.assign(this.part("replay"), { max: last, value: last, hidden: last < 1 });
  }
}

async function ask(content) {
  const question = element("p", "user", content);
  const view = new AnswerView();
  const chat = $("chat");
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  $("hint").hidden = true;
  chat.append(question, view.root);
  chat.scrollTop = chat.scrollHeight;
  try {
    if (!$("model").value) await listModels();
    const messages = [...system, ...history, { role: "user", content }];
    const body = JSON.stringify({ ...settings(), messages, stream: true, diffusing: true, truncation: "auto" });
    const response = await call("v1/chat/completions", { method: "POST", body, signal: answering.signal });
    for await (const event of events(response)) {
      const follows = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 60;
      view.take(event);
      if (follows) chat.scrollTop = chat.scrollHeight;
    }
  } catch (error) {
    view.part("draft").textContent = "";
    if (error.name !== "AbortError") showError(error.message);
    if (!view.settled && question.isConnected) {
      question.remove();
      view.root.remove();
      $("message").value ||= content;
    }
  }
  // A filtered turn would get every later request filtered too.
  if (question.isConnected && !view.wasFiltered) {
    history.push({ role: "user", content }, { role: "assistant", content: view.settled });
  }
}

function setAnswering(controller) {
  answering = controller;
  $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
}

$("composer").addEventListener("submit", async (event) => {
  event.preventDefault();
  const content = $("message").value;
  if (answering || !content.trim()) return;
  $("message").value = "";
  showError("");
  setAnswering(new AbortController());
  await ask(content);
  setAnswering(null);
});
$("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
});
$("stop").addEventListener("click", () => answering?.abort());
$("clear").addEventListener("click", () => {
  answering?.abort();
  history.length = 0;
  $("hint").hidden = false;
  $("chat").replaceChildren($("hint"));
  showError("");
});
const refreshModels = () => listModels().catch((error) => showError(error.message));
$("key").addEventListener("change", refreshModels);
document.querySelector("aside").addEventListener("input", showSettings);
showSettings();
refreshModels();
