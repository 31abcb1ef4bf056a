// A request as code that can be pasted. The key appears only as the name of a variable.

import { BASE_URL, formEntries, hasKey, isMultipart } from "./api.js";

const KEY_VARIABLE = "CALOTYPE_API_KEY";
const OPENAI_UPLOADS = ["image", "mask", "input_reference"];

export function curl(request) {
  const isVideo = request.route === "videos";
  const fields = isVideo ? request.fields : { ...request.fields, response_format: "url" };
  const lines = [`curl ${shellWord(`${BASE_URL}/${request.route}`)}`];
  if (hasKey()) lines.push(`-H "Authorization: Bearer $${KEY_VARIABLE}"`);
  if (isMultipart(request)) {
    // With -F, a text that starts with @ or < would name a file.
    for (const [name, text] of formEntries(fields)) lines.push(`--form-string ${shellWord(`${name}=${text}`)}`);
    for (const [name, file] of request.files) lines.push(`-F ${shellWord(`${name}=@${curlPath(file.name)}`)}`);
  } else {
    lines.push("-H 'Content-Type: application/json'", `-d ${shellWord(literal(fields))}`);
  }
  const command = lines.join(" \\\n  ");
  if (!isVideo) return command;
  return `${command}\n# Poll /v1/videos/ID until it is completed, then get /v1/videos/ID/content`;
}

export function python(request) {
  const isVideo = request.route === "videos";
  const lines = [];
  if (!isVideo) lines.push("import base64");
  if (hasKey()) lines.push("import os");
  lines.push("from pathlib import Path", "", "import openai", "");

  const key = hasKey() ? `os.environ["${KEY_VARIABLE}"]` : '"none"';
  lines.push(`client = openai.OpenAI(base_url=${literal(BASE_URL)}, api_key=${key})`);
  const fitsMethod = request.files.every(([name]) => OPENAI_UPLOADS.includes(name));
  const creation = fitsMethod ? methodCall(request) : plainPost(request);
  if (isVideo) {
    lines.push(`video = ${creation}`, "client.videos.poll(video.id)");
    lines.push('Path("video.mp4").write_bytes(client.videos.download_content(video.id).read())');
  } else {
    lines.push(`images = ${creation}`, 'Path("picture.png").write_bytes(base64.b64decode(images.data[0].b64_json))');
  }
  return lines.join("\n");
}

function methodCall({ route, fields, files }) {
  const methods = { "images/generations": "images.generate", "images/edits": "images.edit", videos: "videos.create" };
  const { prompt, size, ...extra } = fields;
  const parameters = [`prompt=${literal(prompt)}`];
  if (size) parameters.push(`size=${literal(size)}`);
  for (const upload of OPENAI_UPLOADS) {
    const paths = files.filter(([name]) => name === upload).map(([, file]) => pythonPath(file));
    if (paths.length === 1) parameters.push(`${upload}=${paths[0]}`);
    if (paths.length > 1) parameters.push(`${upload}=[${paths.join(", ")}]`);
  }
  if (Object.keys(extra).length > 0) parameters.push(`extra_body=${literal(extra)}`);
  return pythonCall(`client.${methods[route]}`, parameters);
}

/** The package's methods send no files but OpenAI's own. */
function plainPost({ route, fields, files }) {
  const pairs = files.map(([name, file]) => `(${literal(name)}, ${pythonPath(file)})`);
  return pythonCall("client.post", [
    literal(`/${route}`),
    `body=${literal(fields)}`,
    `files=[${pairs.join(", ")}]`,
    'options={"headers": {"Content-Type": "multipart/form-data"}}',
    `cast_to=openai.types.${route === "videos" ? "Video" : "ImagesResponse"}`,
  ]);
}

function pythonCall(name, parameters) {
  return [`${name}(`, ...parameters.map((parameter) => `    ${parameter},`), ")"].join("\n");
}

function pythonPath(file) {
  return `Path(${literal(file.name)})`;
}

/** Strings, numbers, and lists and objects of them, in the form that JSON and Python share. */
function literal(value) {
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (typeof value !== "object") return JSON.stringify(value);
  const items = Object.entries(value).map(([name, item]) => `${literal(name)}: ${literal(item)}`);
  return `{${items.join(", ")}}`;
}

function shellWord(text) {
  if (/^[\w@=:/.-]+$/.test(text)) return text;
  return `'${text.replaceAll("'", "'\\''")}'`;
}

/** Within -F, curl gives commas and semicolons a meaning unless the path is in double quotes. */
function curlPath(name) {
  if (/^[\w.-]+$/.test(name)) return name;
  return `"${name.replace(/["\\]/g, "\\$&")}"`;
}
