// Waits for the model, and then joins the form to the viewer.

import { call, health, sleep } from "./api.js";
import { showCode } from "./code.js";
import { byId } from "./dom.js";
import { RequestForm } from "./form.js";
import { makePicture, makeVideo } from "./jobs.js";
import { Viewer } from "./viewer.js";

const NOTICES = {
  loading: "The model is loading. This page will open when it is ready.",
  asleep: "The engine is asleep. This page will open when it wakes.",
  draining: "The server is shutting down.",
  failed: "The engine has failed. The server's log says why.",
  unreachable: "The server cannot be reached. Still trying…",
};

async function waitForModel() {
  for (let state = await health(); state !== "ready"; state = await health()) {
    const notice = NOTICES[state] ?? `The engine is ${state}. This page will open when it is ready.`;
    if (byId("notice").textContent !== notice) byId("notice").textContent = notice; // each change is read aloud
    await sleep(500);
  }
  byId("notice").textContent = "";
  const models = await (await call("models")).json();
  return models.data[0];
}

function openStudio(model) {
  const make = { image: makePicture, video: makeVideo }[model.output];
  if (!make) throw new Error(`This model makes ${model.output}, which only the Python client can fetch.`);
  const form = new RequestForm(model);
  const canEdit = model.output === "image" && model.uploads.includes("image");
  const viewer = new Viewer(canEdit ? (file) => form.edit(file) : null);
  let running = null; // the AbortController of the request in progress

  async function generate() {
    const request = form.read();
    running = new AbortController();
    viewer.start();
    try {
      viewer.finish(request, await make(request, form.previewFields(request), viewer, running.signal));
    } catch (error) {
      if (running.signal.aborted) viewer.stop("Cancelled.");
      else viewer.stop("Failed.", error.message);
    } finally {
      running = null;
    }
  }

  const showForm = () => showCode("The form as code", form.read());
  form.node.oninput = showForm;
  form.node.onsubmit = (event) => {
    event.preventDefault();
    if (!running) generate();
  };
  byId("cancel").onclick = () => running?.abort();
  addEventListener("keydown", (event) => {
    if (event.isComposing) return;
    if (event.key === "Escape") running?.abort();
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
      event.preventDefault();
      form.node.requestSubmit();
    }
  });

  showForm();
  byId("studio").hidden = false;
  form.focus();
}

try {
  const model = await waitForModel();
  document.title = `${model.id} · Calotype`;
  byId("model").textContent = model.id;
  openStudio(model);
} catch (error) {
  byId("notice").textContent = error.message;
}
