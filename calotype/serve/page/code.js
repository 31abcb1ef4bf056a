// The panel that shows a request as code.

import { byId } from "./dom.js";
import * as snippets from "./snippets.js";

let shownRequest;

export function showCode(title, request) {
  shownRequest = request;
  byId("code-title").textContent = title;
  render();
}

function render() {
  const language = byId("languages").querySelector(":checked").value;
  byId("snippet").textContent = snippets[language](shownRequest);
  byId("copy").textContent = "Copy";
}

async function copy() {
  try {
    await navigator.clipboard.writeText(byId("snippet").textContent);
    byId("copy").textContent = "Copied";
  } catch {
    // Over plain HTTP, only a page from localhost has a clipboard.
    getSelection().selectAllChildren(byId("snippet"));
    byId("copy").textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
}

byId("languages").onchange = render;
byId("copy").onclick = copy;
