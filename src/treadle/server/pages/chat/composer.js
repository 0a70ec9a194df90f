// The draft: its text, its images and its settings.

import {$, announce, fromTemplate, isNewTo, setText, setValue} from "./dom.js";
import {readImage} from "./images.js";
import * as library from "./library.js";
import * as models from "./models.js";

/** The names of the files that could not be attached, until the draft next changes. */
let unreadable = [];

export function start(actions, current, onChange) {
  function change(conversation, changes, refused = []) {
    unreadable = refused;
    Object.assign(conversation.draft, changes);
    library.saveDraft(conversation);
    onChange();
  }

  async function attach(files) {
    const conversation = current(), results = await Promise.allSettled(files.map(readImage));
    const images = results.filter(({value}) => value).map(({value}) => value);
    const refused = files.filter((_, index) => !results[index].value).map(({name}) => name);
    change(conversation, {images: [...conversation.draft.images, ...images]}, refused);
    if (images.length) announce(`Attached ${images.map(({name}) => name).join(", ")}`);
  }

  $("text").oninput = () => change(current(), {text: $("text").value});
  $("composer").onsubmit = event => {
    event.preventDefault();
    // Enter has no submitter, and must not stop an answer.
    if (current().answering) return event.submitter && current().answering.abort();
    const {text, images} = current().draft;
    if (images.length && !models.canSee(models.modelFor(current()))) return announce($("image-notice").textContent);
    if (text.trim() || images.length) actions.send();
  };
  addEventListener("keydown", event => {
    if (!event.target.matches("main textarea") || event.isComposing) return;
    if (event.key === "Escape" && event.target === $("text")) current().answering?.abort();
    if (event.key !== "Enter" || event.shiftKey) return;
    event.preventDefault();
    event.target.form.requestSubmit();
  });

  $("attach").onclick = () => $("files").click();
  $("files").onchange = () => {
    attach([...$("files").files]);
    $("files").value = "";
  };
  $("attachments").onclick = ({target}) => {
    if (!target.closest("button")) return;
    const index = [...$("attachments").children].indexOf(target.closest("li"));
    change(current(), {images: current().draft.images.toSpliced(index, 1)});
    $("text").focus();
  };
  listenForFiles(attach);

  // The choice of model belongs to the form, but does not lie within it.
  for (const control of $("settings").elements) {
    control.oninput = () => {
      library.saveSettings(current(), {...current().draft.settings, [control.name]: control.value});
      onChange();
    };
  }
}

function listenForFiles(attach) {
  addEventListener("paste", event => {
    const {files, types} = event.clipboardData;
    // Spreadsheets copy a picture of the cells along with their text.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    attach([...files]);
  });
  for (const type of ["dragover", "dragleave", "drop"]) {
    addEventListener(type, event => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("dropping", type === "dragover");
      if (type === "drop") attach([...event.dataTransfer.files]);
    });
  }
}

export function show(conversation) {
  const {text, images, settings} = conversation.draft;
  setValue($("text"), text);
  setText($("send"), conversation.answering ? "Stop" : "Send");
  for (const id of ["text", "send", "attach"]) $(id).disabled = models.cannotChat();
  for (const control of $("settings").querySelectorAll("[name]")) setValue(control, settings[control.name] ?? "");
  if (isNewTo($("attachments"), images)) $("attachments").replaceChildren(...images.map(thumbnailOf));
  setText($("image-notice"), imageNotice(conversation));
}

function thumbnailOf({name, url}) {
  const item = fromTemplate("attachment");
  Object.assign(item.querySelector("img"), {alt: name, src: url});
  item.querySelector("button").ariaLabel = `Remove ${name}`;
  return item;
}

function imageNotice(conversation) {
  if (unreadable.length) return `${unreadable.join(", ")} could not be read as an image. Use PNG, JPEG, WebP or GIF.`;
  const model = models.modelFor(conversation);
  if (models.canSee(model)) return "";
  if (conversation.draft.images.length) {
    const able = models.chatModels().filter(models.canSee).map(({id}) => id);
    const advice = able.length ? `, or choose ${able.join(" or ")}` : "; no model on this server can";
    return `${model.id} cannot see images. Remove the image to send${advice}.`;
  }
  const hasImages = conversation.messages.some(({images}) => images?.length);
  return hasImages ? `${model.id} cannot see images, so it gets only the text of this chat.` : "";
}
