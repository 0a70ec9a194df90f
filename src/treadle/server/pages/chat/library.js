// All conversations. Each tab keeps those that it has opened in memory, so it works on if the store does not.
// Tabs tell each other what they write. If two still change one conversation at once, the later goes on as a copy.

import {Conversation, isBlank, newId} from "./conversation.js";
import * as store from "./store.js";

// The draft whose settings a new conversation starts with. No id is a number.
const DEFAULTS = 0;

const opened = new Map();
const summaries = new Map();
const otherTabs = new BroadcastChannel("treadle-chat");
let defaultSettings = {};
let queue = Promise.resolve();
let failure = "";
let onChange;

/** What the user should know about the store. */
export const noticeFor = ({isCopy}) =>
  failure || (isCopy ? "Another tab changed this chat at the same time. Both versions are in the list." : "");

export async function start(listener) {
  onChange = listener;
  otherTabs.onmessage = ({data}) => inTurn(() => catchUp(data));
  await inTurn(readSummaries);
}

/** The latest first. */
export const list = () => [...summaries.values()].sort((a, b) => b.changed - a.changed);

export async function open(id = newId()) {
  if (opened.has(id)) return opened.get(id);
  const conversation = new Conversation(id);
  await inTurn(async () => {
    defaultSettings = (await store.read("drafts", DEFAULTS))?.settings ?? defaultSettings;
    Object.assign(conversation, await store.read("histories", id));
    conversation.draft = await store.read("drafts", id) ?? conversation.draft;
  });
  if (!conversation.title) conversation.draft.settings = defaultSettings;
  if (!opened.has(id)) opened.set(id, conversation);
  return opened.get(id);
}

/** Saves the messages. */
export function save(conversation) {
  if (conversation.isDeleted) return;
  conversation.isUnsaved = true;
  opened.set(conversation.id, conversation);
  summaries.set(conversation.id, summaryOf(conversation));
  inTurn(() => writeHistory(conversation));
}

export function saveDraft(conversation) {
  // A draft alone puts a conversation into the list, where it can be found again.
  if (!conversation.title) return erase(conversation);
  if (!conversation.messages.length) save(conversation);
  inTurn(async () => {
    await store.writeDraft(conversation.id, conversation.draft);
    otherTabs.postMessage({id: conversation.id, table: "drafts"});
  });
}

export function saveSettings(conversation, settings) {
  conversation.draft.settings = defaultSettings = settings;
  inTurn(() => store.writeDraft(DEFAULTS, {settings}));
  saveDraft(conversation);
}

export function remove(id) {
  const conversation = opened.get(id) ?? new Conversation(id);
  conversation.isDeleted = true;
  conversation.answering?.abort();
  opened.delete(id);
  erase(conversation);
  // There may be room for them now.
  unsaved().forEach(save);
}

const unsaved = () => [...opened.values()].filter(({isUnsaved, title}) => isUnsaved && title);

function erase({id}) {
  if (!summaries.delete(id)) return;
  inTurn(async () => {
    await store.erase(id);
    summaries.delete(id);
    otherTabs.postMessage({id, table: "histories"});
  });
}

/** Uses the store after all that was asked of it before, and tells the user if that fails. */
function inTurn(work) {
  return queue = queue.then(work).catch(error => {
    failure = error?.name === "QuotaExceededError"
      ? "This browser's storage is full, so the latest changes would be lost on a reload. Delete some chats to make room."
      : "This browser does not let the page store anything, so chats last only until this tab is reloaded or closed.";
  }).then(onChange);
}

const summaryOf = ({id, title}) => ({id, title, changed: Date.now(), revision: newId()});

async function writeHistory(conversation) {
  const {firstShown} = conversation, summary = summaryOf(conversation);
  // A draft may have been emptied since.
  if (!summary.title) return;
  const messages = conversation.messages.filter(message => message.ending || !isBlank(message));
  if (await store.writeHistory(summary, {messages, firstShown}, conversation.revision)) {
    Object.assign(conversation, {revision: summary.revision, isUnsaved: false});
    summaries.set(summary.id, summary);
    if (!unsaved().length) failure = "";
    return otherTabs.postMessage({id: summary.id, table: "histories"});
  }
  opened.delete(conversation.id);
  Object.assign(conversation, {id: newId(), isCopy: true});
  opened.set(conversation.id, conversation);
  await writeHistory(conversation);
  await store.writeDraft(conversation.id, conversation.draft);
  await readSummaries();
}

async function readSummaries() {
  const stored = await store.readSummaries();
  for (const id of summaries.keys()) if (!opened.get(id)?.isUnsaved) summaries.delete(id);
  for (const summary of stored) summaries.set(summary.id, summary);
}

/** Takes over what another tab has written. */
async function catchUp({id, table}) {
  const conversation = opened.get(id);
  if (table === "histories") await readSummaries();
  if (!conversation) return;
  const stored = await store.read(table, id);
  // What was deleted there stays on the screen here, and is stored again if it goes on.
  if (!stored) return;
  if (table === "drafts") conversation.draft = stored;
  else if (!conversation.answering && !conversation.isUnsaved && !conversation.edit) Object.assign(conversation, stored);
}
