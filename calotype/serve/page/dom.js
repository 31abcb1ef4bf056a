export function byId(id) {
  return document.getElementById(id);
}

/** A new element. Children that are strings become text, never markup. */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** An `img` of a blob that is shown only once, so that its URL need not outlive the loading. */
export function pictureOf(blob, alt) {
  const src = URL.createObjectURL(blob);
  const release = () => URL.revokeObjectURL(src);
  return element("img", { src, alt, onload: release, onerror: release });
}
