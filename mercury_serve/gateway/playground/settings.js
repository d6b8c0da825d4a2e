// The panel of settings, which the browser remembers.

import { modelNames } from "./api.js";
import { $, fromTemplate } from "./dom.js";
import { browser, tab } from "./storage.js";

const RUNGS = ["instant", "low", "medium", "high"];
const DEADLINES_MS = [100, 200, 300, 500, 750, 1000, 1500, 2000, 3000, 5000, 10000, 30000, null];
const SIDES = ["a", "b"];

const kept = () => [...document.querySelectorAll("[data-kept]")];

/** The request fields that trade quality for time. Only Compare uses side b. */
export function pace(side) {
  const [deadline, quality, floor] = ["deadline", "quality", "floor"].map((name) => $(`${name}-${side}`).value);
  return {
    deadline_ms: DEADLINES_MS[deadline],
    quality: RUNGS[quality],
    min_quality: RUNGS[Math.min(floor, quality)],
  };
}

export const deadlineText = (ms) => (ms ? `${ms / 1000} s` : "none");

function addSliders(side) {
  const fieldset = fromTemplate("pace");
  fieldset.querySelector("legend").textContent = `Setting ${side.toUpperCase()}`;
  for (const input of fieldset.querySelectorAll("input")) {
    input.id = input.parentElement.querySelector("label").htmlFor = `${input.name}-${side}`;
  }
  if (side === "b") {
    fieldset.dataset.modes = "compare";
    fieldset.querySelector("[name=quality]").value = RUNGS.indexOf("low");
  }
  $("paces").append(fieldset);
}

function show() {
  const texts = { temperature: $("temperature").value };
  for (const side of SIDES) {
    const { deadline_ms, quality, min_quality } = pace(side);
    texts[`deadline-${side}`] = deadlineText(deadline_ms);
    texts[`quality-${side}`] = quality;
    texts[`floor-${side}`] = min_quality;
  }
  for (const [id, text] of Object.entries(texts)) {
    $(id).previousElementSibling.textContent = text;
    $(id).setAttribute("aria-valuetext", text);
  }
  const mode = $("mode").value;
  for (const each of document.querySelectorAll("[data-modes]")) {
    each.hidden = !each.dataset.modes.split(" ").includes(mode);
  }
  $("message").placeholder = mode === "infill" ? "Text before the gap" : "Message";
}

/** Follows the server's list, and keeps the chosen model while it is served. */
export async function refreshModels(signal) {
  const names = await modelNames(signal);
  const select = $("model");
  if (names.join("\n") === [...select.options].map(({ value }) => value).join("\n")) return;
  const chosen = select.value || browser.read("model");
  select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
}

export function startSettings() {
  SIDES.forEach(addSliders);
  const saved = browser.read("settings") ?? {};
  for (const control of kept()) control.value = saved[control.id] ?? control.value;
  $("mode").value ||= "chat";
  $("key").value = tab.read("key") ?? "";
  $("key-row").hidden = !$("key").value;
  $("settings").open = !matchMedia("(max-width: 46rem)").matches;
  document.querySelector("aside").addEventListener("input", () => {
    browser.write("settings", Object.fromEntries(kept().map(({ id, value }) => [id, value])));
    if ($("model").value) browser.write("model", $("model").value);
    tab.write("key", $("key").value);
    show();
  });
  show();
}
