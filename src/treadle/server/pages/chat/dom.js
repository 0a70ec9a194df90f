// Small means of changing the page without disturbing its reader.

export const $ = id => document.getElementById(id);

export const fromTemplate = id => $(id).content.firstElementChild.cloneNode(true);

export const create = (tag, properties) => Object.assign(document.createElement(tag), properties);

/** Has a screen reader say this. */
export function announce(text) {
  $("announcer").textContent = text;
}

const shownValues = new WeakMap();

/** Whether the element has yet to show this value, which the caller then sees to. */
export function isNewTo(element, value) {
  if (shownValues.has(element) && shownValues.get(element) === value) return false;
  shownValues.set(element, value);
  return true;
}

export function setText(element, text) {
  if (element.textContent !== text) patch(element, text ? [new Text(text)] : []);
}

export function setValue(control, value) {
  if (control.value !== value) control.value = value;
}

/** Gives the parent these children, but keeps the nodes that it can. So selection, focus and scrolling stay. */
export function patch(parent, children) {
  const olds = [...parent.childNodes];
  for (const fresh of [...children]) {
    const old = olds.shift();
    if (!old) parent.append(fresh);
    else if (old instanceof Text && fresh instanceof Text) patchText(old, fresh.data);
    else if (!old.cloneNode().isEqualNode(fresh.cloneNode())) old.replaceWith(fresh);
    // A button may be saying "Copied".
    else if (!old.matches("button")) patch(old, fresh.childNodes);
  }
  for (const old of olds) old.remove();
}

function patchText(node, text) {
  if (node.data === text) return;
  const old = node.data;
  let same = 0;
  while (same < text.length && old[same] === text[same]) same++;
  node.replaceData(same, node.length, text.slice(same));
}
