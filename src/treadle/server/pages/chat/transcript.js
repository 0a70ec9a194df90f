// Shows a conversation's messages. The only markup that enters the page is what the server made of an answer.

import {copy} from "./clipboard.js";
import {$, create, fromTemplate, isNewTo, patch, setText, setValue} from "./dom.js";

const NOTES = {length: "Cut off at the limit on tokens.", context: "Cut off.", stopped: "Stopped."};

/** `actions` has what the buttons of a message do, given its index. */
export function start(actions, current) {
  const indexOf = element => [...$("messages").children].indexOf(element.closest("article"));
  const copying = {
    copy: (index, button) => copy(current().messages[index].text, button),
    copyCode: (_, button) => copy(button.closest("figure").querySelector("code").textContent.replace(/\n$/, ""), button),
  };
  $("messages").onclick = ({target}) => {
    const button = target.closest("[data-action]");
    if (button) ({...actions, ...copying})[button.dataset.action](indexOf(button), button);
  };
  $("messages").oninput = ({target}) => actions.typeEdit(indexOf(target), target.value);
  $("messages").onsubmit = event => {
    event.preventDefault();
    actions.sendEdit();
  };
  $("messages").onkeydown = event => {
    if (event.key === "Escape" && event.target.form) actions.cancel(indexOf(event.target));
  };
}

export const focusIn = (index, selector) => $("messages").children[index].querySelector(selector).focus();

export function scrollToEnd() {
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

/** Keeps the end in view through a change, unless the reader has scrolled away from it or is selecting. */
export function following(change) {
  const {scrollHeight, scrollTop, clientHeight} = $("scroller"), selection = getSelection();
  const isSelecting = !selection.isCollapsed && $("messages").contains(selection.anchorNode);
  change();
  const hasChanged = $("scroller").scrollHeight !== scrollHeight || $("scroller").clientHeight !== clientHeight;
  if (hasChanged && scrollHeight - scrollTop - clientHeight < 24 && !isSelecting) scrollToEnd();
}

export function show(conversation, model) {
  const {messages} = conversation, list = $("messages");
  if (isNewTo(list, conversation)) list.replaceChildren();
  $("welcome").hidden = messages.length > 0;
  while (list.children.length > messages.length) list.lastChild.remove();
  for (const [index, message] of messages.entries()) {
    if (!list.children[index]) list.append(fromTemplate(`${message.role}-message`));
    if (!list.children[index].matches(`.${message.role}`)) list.children[index].replaceWith(fromTemplate(`${message.role}-message`));
    if (message.role === "user") showQuestion(list.children[index], conversation, index);
    else showAnswer(list.children[index], conversation, index, model);
  }
}

function showQuestion(article, {messages, firstShown, edit, answering}, index) {
  const part = selector => article.querySelector(selector), {text, images} = messages[index];
  const isEdited = edit?.index === index;
  part(".cut").hidden = !index || index !== firstShown;
  if (isNewTo(part(".images"), images)) {
    // With their sizes, the page does not move when they have been decoded.
    part(".images").replaceChildren(...images.map(({name, url, ...size}) => create("img", {alt: name, src: url, ...size})));
  }
  setText(part(".text"), text);
  part(".text").hidden = isEdited || !text;
  part("form").hidden = !isEdited;
  part("form .small").hidden = index === messages.findLastIndex(({role}) => role === "user");
  part("form .primary").disabled = Boolean(answering);
  // Another edit that is under way would be lost.
  part("[data-action=edit]").hidden = Boolean(answering || edit);
  if (isEdited) setValue(part("textarea"), edit.text);
}

function showAnswer(article, {messages, answering}, index, model) {
  const part = selector => article.querySelector(selector), message = messages[index];
  const isLast = index === messages.length - 1, isGrowing = isLast && Boolean(answering);
  part("details").hidden = !message.reasoning;
  setText(part(".reasoning"), message.reasoning);
  showText(part(".text"), message);
  setText(part(".note"), isGrowing ? progressOf(message, model) : endingOf(message));
  part("[data-action=copy]").hidden = !message.text;
  part("[data-action=regenerate]").hidden = !isLast || isGrowing;
  setText(part(".byline"), [message.model, message.rate && `${message.rate.toFixed(1)} tokens/s`].filter(Boolean).join(" · "));
}

function showText(element, {text, html}) {
  element.classList.toggle("plain", !html);
  if (!isNewTo(element, html || text)) return;
  if (!html) return patch(element, [new Text(text)]);
  const {content} = create("template", {innerHTML: html});
  for (const caption of content.querySelectorAll("figcaption")) caption.append(fromTemplate("copy-code"));
  patch(element, content.childNodes);
}

function progressOf({text, reasoning}, model) {
  if (text) return "";
  if (reasoning) return "Thinking…";
  const isLoading = ["unloaded", "loading"].includes(model?.status);
  return isLoading ? `Loading ${model.id}. The answer will start when it is ready…` : "Waiting for the model…";
}

function endingOf({text, ending}) {
  if (!ending) return "This answer is not complete.";
  return NOTES[ending] ?? (text ? "" : "The model gave an empty answer.");
}
