// Keeps the newest part of the chat in view, unless the user has scrolled away from it.

import { $ } from "./dom.js";

const NEAR_THE_END = 60; // In pixels.
const MARGIN = 2; // Scrolling is by whole pixels, and would cut off a fraction of one.

let followed = null;

const overhang = () => followed.getBoundingClientRect().bottom - $("chat").getBoundingClientRect().bottom;

const showsEnd = () => followed?.isConnected && overhang() < NEAR_THE_END && overhang() > -$("chat").clientHeight;

function showEnd() {
  $("chat").scrollTop += Math.max(0, overhang() + MARGIN);
}

/** Brings an element into view, or its end if it does not fit. */
export function follow(element) {
  followed = element;
  element.scrollIntoView({ block: "nearest" });
  showEnd();
}

/** Makes a change to the page, after which `next` is the part to follow. */
export function whileFollowing(change, next = followed) {
  const follows = showsEnd();
  change();
  const moves = next !== followed;
  followed = next;
  if (follows && moves) follow(next);
  else if (follows) showEnd();
}
