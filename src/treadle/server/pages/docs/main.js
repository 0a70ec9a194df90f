// Fetches the server's OpenAPI document, with the key if it needs one, and gives it to Swagger UI.

import { keepAccessible } from "./accessibility.js";
import { plainerViewer } from "./plugin.js";

const byId = id => document.getElementById(id);
// The page's own folder, since a proxy may have put the server under a prefix that it knows nothing of.
const SERVER = new URL(".", location.href).href.slice(0, -1);
const STORED_RESPONSE = "/v1/responses/{response_id}";

function followColourScheme() {
  const dark = matchMedia("(prefers-color-scheme: dark)");
  const follow = () => document.documentElement.classList.toggle("dark-mode", dark.matches);
  dark.addEventListener("change", follow);
  follow();
}

/** The routes that read and delete a response have no example until there is one. */
function offerResponseId(viewer, reply) {
  if (reply.ok && reply.url === `${SERVER}/v1/responses` && reply.body?.id) {
    for (const method of ["get", "delete"]) {
      viewer.specActions.changeParam([STORED_RESPONSE, method], "response_id", "path", reply.body.id);
    }
  }
  return reply;
}

function show(spec, key) {
  const viewer = SwaggerUIBundle({
    domNode: byId("viewer"),
    spec: { ...spec, servers: [{ url: SERVER }] },
    plugins: [plainerViewer],
    validatorUrl: null,
    deepLinking: true,
    tryItOutEnabled: true,
    displayRequestDuration: true,
    defaultModelExpandDepth: 2,
    defaultModelsExpandDepth: -1,
    responseInterceptor: reply => offerResponseId(viewer, reply),
    onComplete: () => key && viewer.preauthorizeApiKey("bearer", key),
  });
  keepAccessible(byId("viewer"));
  // A link cannot send the key.
  if (key) {
    const copy = new Blob([JSON.stringify(spec)], { type: "application/json" });
    Object.assign(byId("document"), { href: URL.createObjectURL(copy), download: "openapi.json" });
  }
  byId("document").hidden = false;
}

/** A header holds bytes, and the server compares them with the key's UTF-8. */
const asHeader = key => String.fromCharCode(...new TextEncoder().encode(key));

async function open(key) {
  let problem = "";
  try {
    const reply = await fetch("openapi.json", { headers: key ? { Authorization: `Bearer ${key}` } : {} });
    if (reply.ok) {
      show(await reply.json(), key);
      byId("entrance").remove();
      return;
    }
    if (reply.status !== 401) problem = `The server answered ${reply.status}. Reload the page to try again.`;
    else if (key) problem = "That is not this server's key.";
    if (reply.status === 401) byId("key-form").hidden = false;
  } catch {
    problem = "The server cannot be reached. Check that it is running, and try again.";
  }
  byId("entrance").hidden = false;
  byId("problem").textContent = problem;
  byId("key").select();
}

followColourScheme();
byId("key-form").addEventListener("submit", event => {
  event.preventDefault();
  open(asHeader(byId("key").value.trim()));
});
open("");
