// One conversation, and the request that it makes.

/** Whether it is the place of an answer of which nothing has come yet. */
export const isBlank = ({role, text, reasoning}) => role === "assistant" && !text && !reasoning;

// crypto.randomUUID is missing over plain HTTP from another host.
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export class Conversation {
  /**
   * The user's are {role, text, images}, and an image is {name, url, width, height}.
   * The model's are {role, text, reasoning, html, model, rate, ending}. One that was interrupted has no ending.
   */
  messages = [];
  /** The index of the first message that the model is shown. */
  firstShown = 0;
  revision = null;
  /** What has yet to be sent. `edit` is {index, text} while an earlier message is being changed. */
  draft = {text: "", images: [], edit: null, settings: {}};

  // These are not stored.
  /** The AbortController of the answer in progress. */
  answering = null;
  /** Why the last attempt to answer failed. */
  error = null;
  /** Whether the store lacks some of the messages. */
  isUnsaved = false;
  isDeleted = false;
  /** Whether it had to take a new id, since another tab wrote to its old one. */
  isCopy = false;

  constructor(id = newId()) {
    this.id = id;
  }

  /** It is empty only if there is nothing to keep. */
  get title() {
    const {text, images} = this.messages[0] ?? this.draft;
    return text.trim().slice(0, 80).replace(/\s+/g, " ") || (images[0]?.name ?? "");
  }

  /** The draft's, unless it came from a tab that has other messages. */
  get edit() {
    return this.messages[this.draft.edit?.index]?.role === "user" ? this.draft.edit : null;
  }

  /** A new conversation with the messages before this one. */
  branchAt(index) {
    const branch = new Conversation();
    branch.messages = structuredClone(this.messages.slice(0, index));
    branch.firstShown = this.firstShown;
    branch.draft.settings = this.draft.settings;
    return branch;
  }

  /** Where each of the turns starts that the model is shown. */
  get shownTurns() {
    return [...this.messages.keys()].filter(index => index >= this.firstShown && this.messages[index].role === "user");
  }

  /** Hides the older half of those turns from the model. Returns false if only the last is left. */
  leaveOutOldest() {
    const turns = this.shownTurns;
    if (turns.length > 1) this.firstShown = turns[Math.floor(turns.length / 2)];
    return turns.length > 1;
  }

  request(model, withImages) {
    const {system, model: _, ...numbers} = this.draft.settings;
    const messages = this.messages
      .slice(this.firstShown)
      .filter(({role, text}) => text || role === "user")
      .map(({role, text, images = []}) => ({role, content: contentOf(text, withImages ? images : [])}));
    return {
      model,
      messages: system ? [{role: "system", content: system}, ...messages] : messages,
      ...Object.fromEntries(Object.entries(numbers).filter(([, value]) => value).map(([name, value]) => [name, Number(value)])),
    };
  }
}

function contentOf(text, images) {
  if (!images.length) return text;
  return [...images.map(({url}) => ({type: "image_url", image_url: {url}})), {type: "text", text}];
}
