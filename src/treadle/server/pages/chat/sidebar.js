// The list of conversations. Each is a link to the page with its id after the #.

import {$, fromTemplate, setText} from "./dom.js";

export function start(actions) {
  $("new-chat").onclick = () => actions.newChat();
  $("conversations").onclick = ({target}) => {
    const {id} = target.closest("li")?.dataset ?? {};
    if (target.closest("a")) close();
    if (!target.closest("button") || !confirm(`Delete “${target.closest("li").querySelector("a").textContent}”?`)) return;
    $("new-chat").focus();
    actions.remove(id);
  };
}

export function close() {
  if ($("sidebar").matches(":popover-open")) $("sidebar").hidePopover();
}

export function show(summaries, current) {
  const list = $("conversations"), items = new Map([...list.children].map(item => [item.dataset.id, item]));
  const listed = new Set(summaries.map(({id}) => id));
  for (const [id, item] of items) if (!listed.has(id)) item.remove();
  for (const [index, {id, title}] of summaries.entries()) {
    const item = items.get(id) ?? fromTemplate("conversation-item"), link = item.querySelector("a");
    // Moving an item would take the focus from it.
    if (list.children[index] !== item) list.insertBefore(item, list.children[index]);
    item.dataset.id = id;
    link.href = `#${id}`;
    link.ariaCurrent = id === current.id ? "page" : null;
    setText(link, title);
    item.querySelector("button").ariaLabel = `Delete ${title}`;
  }
}
