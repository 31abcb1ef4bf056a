// The stage, which shows the running request or a result, and the strip of this visit's results.

import { showCode } from "./code.js";
import { byId, element, pictureOf } from "./dom.js";

const LONGEST_NAME = 48; // characters of the prompt in a file's name

export class Viewer {
  #onEdit;

  /** `onEdit` is given a result's file. It is null if the model cannot edit. */
  constructor(onEdit) {
    this.#onEdit = onEdit;
  }

  start() {
    this.#clear("Waiting for the engine…");
    byId("stage").replaceChildren();
    byId("progress").removeAttribute("value");
    byId("history").querySelectorAll("input").forEach((input) => (input.checked = false));
    this.#setBusy(true);
    byId("viewer").scrollIntoView({ block: "nearest" });
  }

  /** The status is read aloud when it changes, so the steps are counted beside it. */
  progress(fraction, text) {
    if (!byId("step").textContent) byId("status").textContent = "Generating…";
    byId("step").textContent = text;
    byId("progress").value = fraction;
  }

  preview(blob) {
    const picture = pictureOf(blob, "Preview");
    const show = () => {
      if (!byId("progress").hidden) byId("stage").replaceChildren(picture);
    };
    picture.addEventListener("load", show); // no sooner, or the stage would flash empty
  }

  /** End with no result. */
  stop(status, error = "") {
    this.#setBusy(false);
    this.#clear(status);
    byId("stage").replaceChildren();
    byId("error").textContent = error;
    if (error) byId("viewer").scrollIntoView({ block: "nearest" });
  }

  /** End with a result, which joins the strip. */
  finish(request, { blob, thumbnail, extension, seed, size, warnings }) {
    const { prompt } = request.fields;
    const file = new File([blob], `${slug(prompt)}-${seed}.${extension}`, { type: blob.type });
    const result = {
      request: { ...request, fields: { ...request.fields, seed } },
      file,
      url: URL.createObjectURL(file),
      summary: `${size.replace("x", " × ")}, seed ${seed}`,
      warnings: warnings ?? [],
    };
    const choice = element("input", { type: "radio", name: "result", onchange: () => this.#show(result) });
    const tile = element("label", { className: "tile", title: prompt }, choice, pictureOf(thumbnail, prompt));
    byId("history").querySelector("legend").after(tile);
    byId("history").hidden = false;
    choice.checked = true;
    this.#setBusy(false);
    this.#show(result);
  }

  #show({ request, file, url, summary, warnings }) {
    const { prompt } = request.fields;
    const playback = { controls: true, autoplay: true, loop: true, muted: true, playsInline: true };
    const media =
      request.route === "videos"
        ? element("video", { src: url, ariaLabel: prompt, ...playback })
        : element("img", { src: url, alt: prompt });
    this.#clear(summary);
    byId("stage").replaceChildren(media);
    byId("warnings").append(...warnings.map((warning) => element("li", {}, warning)));
    Object.assign(byId("download"), { href: url, download: file.name, hidden: false });
    Object.assign(byId("edit"), { onclick: () => this.#onEdit(file), hidden: !this.#onEdit });
    showCode("This result as code", request);
  }

  #clear(status) {
    byId("status").textContent = status;
    for (const id of ["step", "error", "warnings"]) byId(id).replaceChildren();
    for (const id of ["edit", "download"]) byId(id).hidden = true;
  }

  #setBusy(isBusy) {
    if (document.activeElement === byId("cancel")) byId("generate").focus({ preventScroll: true });
    byId("generate").ariaDisabled = isBusy; // unlike `disabled`, this lets it keep the focus
    byId("history").disabled = isBusy;
    byId("progress").hidden = !isBusy;
    byId("cancel").hidden = !isBusy;
  }
}

/** Only letters and digits, joined by hyphens. */
function slug(prompt) {
  const start = [...prompt.toLowerCase()].slice(0, LONGEST_NAME).join("");
  return start.match(/[\p{L}\p{M}\p{N}]+/gu)?.join("-") ?? "result";
}
