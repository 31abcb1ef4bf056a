// The form: it offers what the model takes, and reads as a request.

import { byId, element } from "./dom.js";
import { Upload } from "./uploads.js";

const PREVIEWS = 12; // about so many for each request
const LONGEST_PREVIEW_GAP = 4; // steps

export class RequestForm {
  node = byId("request");
  #inputs = this.node.elements;
  #model;
  #settings;
  #uploads;
  #loras;

  /** `model` is the entry of /v1/models. */
  constructor(model) {
    this.#model = model;
    this.#settings = model.fields.map((name) => this.#inputs.namedItem(name)).filter(Boolean);
    this.#uploads = model.uploads.map((name) => new Upload(name));
    this.#loras = model.loras.map((name) => new Lora(name));

    for (const input of this.#settings) {
      input.closest("label").hidden = false;
      input.placeholder = model.defaults[input.name] ?? input.placeholder;
    }
    this.#offerSize(model.defaults.size);
    byId("uploads").append(...this.#uploads.map((upload) => upload.node));
    byId("loras").append(...this.#loras.map((lora) => lora.node));
    byId("loras").hidden = model.loras.length === 0;
    if (model.known_words.length > 0) {
      byId("known-words").textContent = `This model knows only these words: ${model.known_words.join(", ")}.`;
      byId("known-words").hidden = false;
    }
  }

  /** What is left empty is left out, so that the server's default applies. */
  read() {
    const { prompt, width, height } = this.#inputs;
    const fields = { prompt: prompt.value };
    if (width.value && height.value) fields.size = `${width.valueAsNumber}x${height.valueAsNumber}`;
    for (const input of this.#settings.filter((input) => input.value)) {
      fields[input.name] = input.type === "number" ? input.valueAsNumber : input.value;
    }
    const loras = this.#loras.filter((lora) => lora.isChosen);
    if (loras.length > 0) {
      fields.lora = oneOrList(loras.map((lora) => lora.name));
      fields.lora_scale = oneOrList(loras.map((lora) => lora.scale));
    }
    const files = this.#uploads.flatMap(({ name, files }) => files.map((file) => [name, file]));
    return { route: this.#route(files), fields, files };
  }

  /** The fields that ask for previews of `request`, if the model gives any. */
  previewFields(request) {
    if (!this.#model.fields.includes("preview_every")) return {};
    const steps = request.fields.num_inference_steps ?? this.#model.defaults.num_inference_steps ?? Infinity;
    return { preview_every: Math.min(Math.ceil(steps / PREVIEWS), LONGEST_PREVIEW_GAP) };
  }

  /** Make `file` the only reference picture, ready for a new prompt. */
  edit(file) {
    this.#uploads.find((upload) => upload.name === "image").set([file]);
    this.focus();
  }

  focus() {
    this.#inputs.prompt.focus();
    this.#inputs.prompt.select();
  }

  #route(files) {
    if (this.#model.output === "video") return "videos";
    return files.length > 0 ? "images/edits" : "images/generations";
  }

  #offerSize(defaultSize) {
    const { width, height } = this.#inputs;
    if (defaultSize) [width.placeholder, height.placeholder] = defaultSize.split("x");
    width.oninput = () => (height.required = Boolean(width.value));
    height.oninput = () => (width.required = Boolean(height.value));
  }
}

class Lora {
  #checkbox = element("input", { type: "checkbox" });
  #scale = element("input", { type: "number", step: "any", placeholder: "1", disabled: true });

  constructor(name) {
    this.name = name;
    this.node = element("div", { className: "lora" }, element("label", {}, this.#checkbox, name), this.#scale);
    this.#scale.ariaLabel = `Scale of ${name}`;
    this.#checkbox.oninput = () => (this.#scale.disabled = !this.isChosen);
  }

  get isChosen() {
    return this.#checkbox.checked;
  }

  get scale() {
    return this.#scale.value ? this.#scale.valueAsNumber : 1;
  }
}

function oneOrList(items) {
  return items.length === 1 ? items[0] : items;
}
