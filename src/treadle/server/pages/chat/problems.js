// Says why a conversation has no whole answer, and what can be done about it.

import {$, create, isNewTo, setText} from "./dom.js";
import {UNREACHABLE} from "./server.js";

const LABELS = {
  retry: "Try again",
  leaveOut: "Leave out the oldest messages",
  liftLimit: "Remove the limit on tokens",
  editLast: "Edit the message",
  openSettings: "Open the settings",
  chooseModel: "Choose another model",
  newChat: "Start a new chat",
};

export const isOverflow = error =>
  error?.code === "context_length_exceeded" || error?.status === 413 || /limit_mm_per_prompt/.test(error?.message);

/** `actions` has a function for each key of LABELS. */
export function show(conversation, actions) {
  const [text, ...offers] = conversation.answering ? [""] : explain(conversation);
  $("problem").hidden = !text;
  setText($("problem").querySelector("p"), text);
  const buttons = $("problem").querySelector(".buttons");
  if (isNewTo(buttons, offers.join())) {
    buttons.replaceChildren(...offers.map(name => create("button", {textContent: LABELS[name], onclick: () => actions[name]()})));
  }
}

/** A text, and then the names of what to offer. */
function explain(conversation) {
  const {error, messages, draft: {settings}} = conversation, last = messages.at(-1);
  if (!error) {
    if (last?.role === "user") return ["This message has no answer yet.", "retry"];
    return last?.ending === "context" ? explainOverflow(conversation, "The answer filled the model's context.") : [""];
  }
  const cause = `${error.message[0].toUpperCase()}${error.message.slice(1)}.`;
  if (isOverflow(error)) return explainOverflow(conversation, cause);
  if (error.status === UNREACHABLE) {
    return ["The server does not answer. Nothing is lost: check that “treadle serve” is running, then try again.", "retry"];
  }
  if (error.status === 401) return ["The API key is missing or wrong. Enter it below, and your message will be sent.", "retry"];
  if (error.status === 429) return [`The server is busy. ${cause} Wait a moment, then try again.`, "retry"];
  if (error.param === "model") return [`${cause} Choose another model, or mend this one and try again.`, "retry", "chooseModel"];
  if (error.status >= 500) return [`${cause} Nothing is lost: see the server's log, start it again if it has stopped, then try again.`, "retry"];
  if (error.param in settings) return [`The server refused a setting. ${cause}`, "openSettings", "retry"];
  return [`The server refused this. ${cause}`, "editLast", "retry"];
}

function explainOverflow({shownTurns, error}, cause) {
  const offers = error?.param === "max_tokens" ? ["liftLimit"] : [];
  if (shownTurns.length > 1) {
    const advice = "The model can go on without the oldest messages, which stay on this page.";
    return [`${cause} ${advice}`, "leaveOut", ...offers, "newChat", "retry"];
  }
  const advice = "Shorten the message or the system prompt, or use a model with a longer context.";
  return [`${cause} ${advice}`, "editLast", ...offers, "retry"];
}
