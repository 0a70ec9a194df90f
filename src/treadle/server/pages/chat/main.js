// Joins the parts. Whatever happens changes a conversation and calls `show`, which brings the page up to date.

import {answer, renderMissing} from "./answering.js";
import * as composer from "./composer.js";
import {$, isNewTo, setText} from "./dom.js";
import * as library from "./library.js";
import * as models from "./models.js";
import * as problems from "./problems.js";
import * as sidebar from "./sidebar.js";
import * as transcript from "./transcript.js";

let current;

function show() {
  if (!current) return;
  transcript.following(() => {
    models.show(current);
    transcript.show(current, models.modelFor(current));
    problems.show(current, actions);
    composer.show(current);
    setText($("store-notice"), library.noticeFor(current));
  });
  sidebar.show(library.list(), current);
  document.title = current.messages.length ? `${current.title} · Treadle` : "Treadle";
  // The address names the conversation, so that a reload and the Back button find it.
  if (isNewTo(location, current.id)) history.replaceState(null, "", `#${current.id}`);
  renderMissing(current, show);
}

function turnTo(conversation) {
  current = conversation;
  show();
  transcript.scrollToEnd();
}

const openAddressed = async () => turnTo(await library.open(location.hash.slice(1) || undefined));

async function ask(conversation = current) {
  const answered = answer(conversation, show);
  if (conversation === current) transcript.scrollToEnd();
  await answered;
}

/** Puts a message of the user's at this index, in the place of all from there on, and has it answered. */
function say(index, {text, images}) {
  current.messages.splice(index, Infinity, {role: "user", text, images});
  current.firstShown = Math.min(current.firstShown, index);
  library.save(current);
  library.saveDraft(current);
  ask();
}

function setEdit(edit) {
  current.draft.edit = edit;
  library.saveDraft(current);
  show();
}

const lastQuestion = () => current.messages.findLastIndex(({role}) => role === "user");

// An action whose button goes away says where the focus goes.
const actions = {
  send() {
    const {text, images} = current.draft;
    Object.assign(current.draft, {text: "", images: []});
    say(current.messages.length, {text, images});
  },
  regenerate: () => actions.retry(),
  retry() {
    $("send").focus();
    return ask();
  },

  edit(index) {
    setEdit(current.edit ?? {index, text: current.messages[index].text});
    transcript.focusIn(current.edit.index, "textarea");
  },
  editLast: () => actions.edit(lastQuestion()),
  typeEdit: (index, text) => setEdit({index, text}),
  cancel(index) {
    setEdit(null);
    transcript.focusIn(index, "[data-action=edit]");
  },
  sendEdit() {
    const {index, text} = current.edit, {images} = current.messages[index];
    if (current.answering || !(text.trim() || images.length)) return;
    setEdit(null);
    // The later messages were typed too, so they are kept.
    if (index < lastQuestion()) {
      current = current.branchAt(index);
      history.pushState(null, "", `#${current.id}`);
    }
    say(index, {text, images});
    $("text").focus();
  },

  async leaveOut() {
    const conversation = current;
    $("send").focus();
    while (conversation.leaveOutOldest()) {
      await ask(conversation);
      if (!problems.isOverflow(conversation.error)) break;
    }
  },
  include() {
    current.firstShown = 0;
    library.save(current);
    $("text").focus();
  },
  liftLimit() {
    library.saveSettings(current, {...current.draft.settings, max_tokens: ""});
    actions.retry();
  },
  openSettings() {
    $("settings").showPopover();
    $("settings").elements[current.error.param].focus();
  },
  chooseModel: () => $("model").focus(),

  async newChat() {
    sidebar.close();
    if (current.title) {
      const conversation = await library.open();
      history.pushState(null, "", `#${conversation.id}`);
      turnTo(conversation);
    }
    $("text").focus();
  },
  async remove(id) {
    library.remove(id);
    if (id === current.id) turnTo(await library.open());
  },
};

await library.start(show);
await openAddressed();
onhashchange = openAddressed;
sidebar.start(actions);
transcript.start(actions, () => current);
composer.start(actions, () => current, show);
$("text").focus();
models.start(show, () => {
  $("text").focus();
  if (current.error?.status === 401) ask();
});
