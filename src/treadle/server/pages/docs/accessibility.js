// Gives Swagger UI's controls the names, the roles and the focus that it leaves out.

// Attributes, by the selector of the elements that lack them.
const MISSING = {
  ".examples-select-element": { "aria-label": "Example" },
  "textarea.body-param__text": { "aria-label": "Request body" },
  ".close-modal": { "aria-label": "Close" },
  ".modal-ux": { role: "dialog", "aria-label": "Authorizations", tabindex: "-1" },
  ".copy-to-clipboard button:not([aria-label])": { "aria-label": "Copy" },
  // What can scroll has to be in reach of a keyboard.
  "pre.microlight, pre.curl, .model-box": { tabindex: "0" },
};

function mend(root) {
  for (const [selector, attributes] of Object.entries(MISSING)) {
    for (const element of root.querySelectorAll(selector)) {
      for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    }
  }
  for (const row of root.querySelectorAll("tr[data-param-name]")) {
    row.querySelector("input")?.setAttribute("aria-label", row.dataset.paramName);
  }
}

export function keepAccessible(root) {
  let opener = null;
  let wasOpen = false;
  root.addEventListener("focusin", ({ target }) => {
    if (!target.closest(".modal-ux")) opener = target;
  });
  new MutationObserver(() => {
    mend(root);
    const dialog = root.querySelector(".modal-ux");
    if (Boolean(dialog) !== wasOpen) (dialog ?? opener)?.focus();
    wasOpen = Boolean(dialog);
  }).observe(root, { childList: true, subtree: true });
}
