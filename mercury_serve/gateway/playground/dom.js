// Text from the user or the model only ever reaches the page through `textContent` or `value`.

export const $ = (id) => document.getElementById(id);

export const fromTemplate = (id) => $(id).content.firstElementChild.cloneNode(true);

export function element(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

/** Sets an element's text, and hides it if there is none. */
export function say(target, text) {
  Object.assign(target, { textContent: text, hidden: !text });
}
