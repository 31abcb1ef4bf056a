// The pictures that go with a request.

import { element, pictureOf } from "./dom.js";

const TITLES = {
  image: "Reference pictures",
  mask: "Mask",
  control_image: "Control pictures",
  input_reference: "First frame",
  last_image: "Last frame",
};
const HINTS = { mask: "A PNG that is transparent where to repaint." };
const REPEATABLE = ["image", "control_image"];

/** One file field: its thumbnails, and a tile that takes a click or a dropped file. Changes bubble as `input`. */
export class Upload {
  files = [];
  #thumbnails = element("div", { className: "thumbnails" });
  #picker;

  constructor(name) {
    const title = TITLES[name] ?? name.replaceAll("_", " ");
    const multiple = REPEATABLE.includes(name);
    this.#picker = element("input", { type: "file", accept: "image/*", multiple, ariaLabel: title });
    this.#picker.onchange = () => {
      const kept = multiple ? this.files : [];
      this.set([...kept, ...this.#picker.files]);
      this.#picker.value = ""; // or the same file could not be picked again
    };
    const tile = element("div", { className: "tile add" }, this.#picker);
    this.name = name;
    this.node = element("fieldset", {}, element("legend", {}, title), this.#thumbnails, tile);
    if (name in HINTS) this.node.append(element("p", { className: "hint" }, HINTS[name]));
  }

  set(files) {
    this.files = files;
    this.#thumbnails.replaceChildren(...files.map((file, index) => this.#thumbnail(file, index)));
    this.node.dispatchEvent(new Event("input", { bubbles: true }));
  }

  #thumbnail(file, index) {
    const label = `Remove ${file.name}`;
    const onclick = () => {
      this.set(this.files.toSpliced(index, 1));
      this.#picker.focus();
    };
    const properties = { type: "button", className: "tile remove", title: label, ariaLabel: label, onclick };
    return element("button", properties, pictureOf(file, ""));
  }
}
