// Copying, with a word on how it went.

import {announce, create} from "./dom.js";

export async function copy(text, button) {
  let copied = true;
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    copied = copyBySelection(text, button);
  }
  announce(button.textContent = copied ? "Copied" : "Could not copy");
  setTimeout(() => button.textContent = "Copy", 1500);
}

// There is no clipboard API over plain HTTP from another host.
function copyBySelection(text, button) {
  const area = create("textarea", {className: "unseen", value: text, readOnly: true});
  document.body.append(area);
  area.select();
  const copied = document.execCommand("copy");
  area.remove();
  button.focus({preventScroll: true});
  return copied;
}
