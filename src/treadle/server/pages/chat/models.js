// What the server offers and how it is doing: its models, its load, and whether it is there and takes our key.

import {$, create, isNewTo, setText, setValue} from "./dom.js";
import {UNREACHABLE, listModels, readMetrics, useKey} from "./server.js";

const POLL_MS = 2000;

/** The cards of /v1/models. */
let cards = [];
/** Why the server last failed to answer a routine call. */
let fault = null;
let metrics = "";
let onChange;

export const isConnected = () => cards.length > 0 && !fault;

export const chatModels = () => cards.filter(card => card.routes.includes("/v1/chat/completions"));

export const canSee = card => card?.input_modalities?.includes("image") ?? true;

/** The one that the settings name, if this server has it, or else the first that works. */
export function modelFor({draft: {settings}}) {
  const models = chatModels();
  return models.find(({id}) => id === settings.model) ?? models.find(({status}) => status !== "failed") ?? models[0];
}

export function start(listener, onKeyTaken) {
  onChange = listener;
  $("key-form").onsubmit = async event => {
    event.preventDefault();
    useKey($("key").value);
    await refresh();
    if (fault?.status === 401) {
      setText($("key-label"), "That API key is wrong. Check it and try again.");
      return $("key").select();
    }
    setText($("key-label"), "This server needs its API key.");
    $("key").value = "";
    onKeyTaken();
  };
  refresh().then(poll);
}

export async function refresh() {
  try {
    [cards, fault] = [await listModels(), null];
  } catch (error) {
    fault = error;
  }
  onChange();
}

// Unlike the list of models, the metrics leave no line in the server's log, unless they are refused.
async function poll() {
  if (!document.hidden && ![401, 403].includes(fault?.status)) {
    try {
      metrics = await readMetrics();
      if (fault) await refresh();
    } catch (error) {
      metrics = "";
      // A proxy may well hide the metrics alone.
      if (!error.status || error.status === 401) fault = error;
    }
    onChange();
  }
  setTimeout(poll, POLL_MS);
}

export function show(conversation) {
  const model = modelFor(conversation);
  if (isNewTo($("model"), JSON.stringify(chatModels().map(labelOf)))) {
    $("model").replaceChildren(...chatModels().map(card => create("option", {value: card.id, text: labelOf(card)})));
  }
  setValue($("model"), model?.id ?? "");
  $("key-form").hidden = fault?.status !== 401;
  // The conversation's own problem says the same.
  setText($("server-notice"), conversation.error ? "" : notice());
  const [queued, cache] = ["num_requests_waiting", "kv_cache_usage_perc"].map(name => metricOf(model, name));
  setText($("queue"), isNaN(queued) ? "" : `${queued} queued`);
  setText($("cache"), isNaN(cache) ? "" : `${(100 * cache).toFixed(1)}% of cache`);
}

export const cannotChat = () => cards.length > 0 && !chatModels().length;

/** Without the name of its owner, which is all that a narrow screen would show, unless another model needs that. */
function shortName(id) {
  const tail = name => name.split("/").at(-1);
  return cards.filter(card => tail(card.id) === tail(id)).length === 1 && tail(id) || id;
}

function labelOf({id, parent, status}) {
  return shortName(id) + (parent ? ` (adapter of ${shortName(parent)})` : "") + (status === "failed" ? " (failed)" : "");
}

function notice() {
  if (fault?.status === 401) return "";
  if (fault?.status === UNREACHABLE) return "The server does not answer. Your chats are still here, and the page keeps trying.";
  if (fault) return `The server refuses this page: ${fault.message}.`;
  if (!cannotChat()) return "";
  const routes = new Set(cards.flatMap(card => card.routes));
  return `No model here chats. This server answers on ${[...routes].join(", ")}, which are described at /docs.`;
}

function metricOf(model, name) {
  const lines = metrics.split("\n").filter(line => line.startsWith(`treadle:${name}{`));
  const line = lines.length === 1 ? lines[0] : lines.find(line => line.includes(`"${model?.parent ?? model?.id}"`));
  return Number(line?.split(" ").at(-1));
}
