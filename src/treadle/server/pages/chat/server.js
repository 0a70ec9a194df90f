// Every call to the server. Paths are relative, so that the page works behind a proxy's prefix.

/** A refusal in the API's shape. The status is UNREACHABLE if the server gave no answer, or broke it off. */
export class ServerError extends Error {
  constructor(status, {message, code, param} = {}) {
    super(message ?? `the status was ${status}`);
    Object.assign(this, {status, code, param});
  }
}

export const UNREACHABLE = 0;
// For all but an answer, which may wait long for its model.
const TIMEOUT_MS = 15_000;

// The key is kept here and nowhere else.
let authorization = {};

export function useKey(key) {
  // A header holds bytes.
  authorization = {Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key.trim()))}`};
}

function unreachable(error) {
  throw error.name === "AbortError" ? error : new ServerError(UNREACHABLE);
}

async function call(path, body, signal = AbortSignal.timeout(TIMEOUT_MS)) {
  const headers = {"Content-Type": "application/json", ...authorization};
  const options = body ? {method: "POST", body: JSON.stringify(body)} : {};
  const response = await fetch(path, {...options, headers, signal}).catch(unreachable);
  if (response.ok) return response;
  // A proxy's errors are not JSON.
  const {error} = await response.json().catch(() => ({}));
  throw new ServerError(!error && response.status > 500 ? UNREACHABLE : response.status, error);
}

export const listModels = async () => (await (await call("v1/models")).json()).data;

export const readMetrics = async () => (await call("metrics")).text();

export const renderMarkdown = async text => (await (await call("chat/markdown", {text})).json()).html;

/** Yields the chunks of an answer. */
export async function* streamChat(request, signal) {
  const body = {...request, stream: true, stream_options: {continuous_usage_stats: true}};
  const response = await call("v1/chat/completions", body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const {value, done} = await reader.read().catch(unreachable);
    if (done) throw new ServerError(UNREACHABLE);
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter(event => event.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new ServerError(Number(chunk.error.code) || 500, chunk.error);
      yield chunk;
    }
  }
}
