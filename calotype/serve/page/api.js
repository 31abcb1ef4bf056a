// Calls to the server, and the key that they may need.

import { byId } from "./dom.js";

export const BASE_URL = new URL("v1", document.baseURI).href;
const KEY_NAME = `key of ${BASE_URL}`;

let key = withStorage((storage) => storage.getItem(KEY_NAME));

export function hasKey() {
  return Boolean(key);
}

export function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

export async function health() {
  try {
    const response = await fetch("health");
    return (await response.json()).status;
  } catch {
    return "unreachable";
  }
}

/** The response of a route under /v1. A 401 asks for the key and tries again; any other failure throws. */
export async function call(route, options = {}) {
  while (true) {
    const headers = new Headers(options.headers);
    if (key) headers.set("Authorization", `Bearer ${key}`);
    const response = await fetch(`${BASE_URL}/${route}`, { ...options, headers }).catch((cause) => {
      throw new Error("The server cannot be reached.", { cause });
    });
    if (response.ok) return response;
    if (response.status !== 401) throw new Error(await explain(response));
    await askForKey();
  }
}

export function isMultipart({ route }) {
  return route !== "images/generations";
}

/** Fields as the [name, text] pairs of a multipart body. */
export function formEntries(fields) {
  return Object.entries(fields).flatMap(([name, value]) => {
    if (Array.isArray(value)) return value.map((item) => [`${name}[]`, String(item)]);
    return [[name, String(value)]];
  });
}

/** Send a request, which is `{route, fields, files}`. Its files are [name, File] pairs. */
export function post(request, extraFields, signal) {
  const fields = { ...request.fields, ...extraFields };
  const content = isMultipart(request) ? asMultipart(fields, request.files) : asJson(fields);
  return call(request.route, { method: "POST", signal, ...content });
}

/** The data of each server-sent event. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data:")) yield JSON.parse(line.slice("data:".length));
    }
  }
}

function asJson(fields) {
  return { headers: { "Content-Type": "application/json" }, body: JSON.stringify(fields) };
}

/** Not FormData, which turns a prompt's line breaks into CRLF and so changes the picture. */
function asMultipart(fields, files) {
  const boundary = crypto.getRandomValues(new Uint32Array(4)).join("-");
  const start = `--${boundary}\r\nContent-Disposition: form-data;`;
  const parts = [
    ...formEntries(fields).map(([name, text]) => `${start} name="${name}"\r\n\r\n${text}\r\n`),
    ...files.flatMap(([name, file]) => [`${start} name="${name}"; filename="${name}"\r\n\r\n`, file, "\r\n"]),
    `--${boundary}--\r\n`,
  ];
  return { headers: { "Content-Type": `multipart/form-data; boundary=${boundary}` }, body: new Blob(parts) };
}

async function explain(response) {
  const body = await response.json().catch(() => null); // a proxy's refusal may not be JSON
  return body?.error?.message ?? `The server answered with status ${response.status}.`;
}

async function askForKey() {
  const dialog = byId("key-dialog");
  byId("key-hint").textContent = key ? "The server refused that key." : "It is kept until this tab closes.";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  key = byId("key").value.trim();
  byId("key").value = "";
  withStorage((storage) => storage.setItem(KEY_NAME, key));
}

/** A browser that blocks site data throws at the mention of sessionStorage. The key then lasts until a reload. */
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}
