// Gets one answer: streams it, has it rendered as it grows, and saves it along the way.

import {isBlank} from "./conversation.js";
import {announce} from "./dom.js";
import * as library from "./library.js";
import * as models from "./models.js";
import {renderMarkdown, streamChat} from "./server.js";

const RENDER_MS = 200;
const SAVE_MS = 1000;

const sleep = ms => new Promise(resolve => setTimeout(resolve, ms));

/** Answers the last of the user's messages. An answer that it already has is replaced, unless nothing comes of this. */
export async function answer(conversation, onChange) {
  if (conversation.answering) return;
  const {signal} = conversation.answering = new AbortController(), {messages} = conversation;
  const former = messages.at(-1).role === "assistant" ? [messages.pop()] : [];
  const message = {role: "assistant", text: "", reasoning: "", html: null};
  conversation.error = null;
  messages.push(message);
  announce("Answering");
  onChange();

  // A slow start may mean that the model is being loaded, which its card would say.
  const slowStart = setTimeout(() => isBlank(message) && models.refresh(), 1000);
  const saving = setInterval(() => isBlank(message) || library.save(conversation), SAVE_MS);
  const rendering = new AbortController();
  keepRendered(message, rendering.signal, onChange);
  try {
    if (!models.isConnected()) await models.refresh();
    const model = models.modelFor(conversation);
    message.model = model?.id;
    await receive(streamChat(conversation.request(model?.id, models.canSee(model)), signal), message, onChange);
    if (message.ending === "length" && !conversation.draft.settings.max_tokens) message.ending = "context";
  } catch (error) {
    if (signal.aborted) message.ending = "stopped";
    else conversation.error = error;
  }
  clearTimeout(slowStart);
  clearInterval(saving);
  rendering.abort();

  if (isBlank(message) && (conversation.error || signal.aborted)) messages.splice(-1, 1, ...former);
  else message.html = await renderMarkdown(message.text).catch(() => null);
  conversation.answering = null;
  library.save(conversation);
  announce(conversation.error ? "" : signal.aborted ? "Stopped" : message.text);
  onChange();
  if (conversation.error || models.modelFor(conversation)?.status !== "loaded") models.refresh();
}

async function receive(chunks, message, onChange) {
  let first;
  for await (const {choices: [choice], usage} of chunks) {
    message.text += choice?.delta.content ?? "";
    message.reasoning += choice?.delta.reasoning ?? "";
    message.ending = choice?.finish_reason ?? message.ending;
    const now = {tokens: usage?.completion_tokens, seconds: performance.now() / 1000};
    if (now.tokens) first ??= now;
    if (now.seconds > first?.seconds) message.rate = (now.tokens - first.tokens) / (now.seconds - first.seconds);
    if (!message.html) onChange();
  }
}

async function keepRendered(message, signal, onChange) {
  for (let rendered = ""; !signal.aborted;) {
    const start = performance.now();
    if (message.text !== rendered) {
      const html = await renderMarkdown(rendered = message.text).catch(() => null);
      if (signal.aborted) return;
      message.html = html;
      onChange();
    }
    // The server has a model to run, so a long answer is rendered less often.
    await sleep(Math.max(RENDER_MS, 5 * (performance.now() - start)));
  }
}

const tried = new WeakSet();

/** Renders the answers that a reload or the server's absence left unfinished or plain. */
export async function renderMissing(conversation, onChange) {
  if (conversation.answering || !models.isConnected()) return;
  for (const message of conversation.messages) {
    if (message.role === "user" || (message.html !== null && message.ending) || tried.has(message)) continue;
    tried.add(message);
    message.html = await renderMarkdown(message.text).catch(error => {
      if (error.status !== 400) setTimeout(() => tried.delete(message), 1000);
      return null;
    });
    onChange();
  }
}
