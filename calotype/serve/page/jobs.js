// Runs one request to its end, and gives its result: `{blob, thumbnail, extension, seed, size, warnings}`.
// Meanwhile `watcher` is told of `progress(fraction, text)` and of each `preview(blob)`.

import { call, events, post, sleep } from "./api.js";

const POLL_MILLISECONDS = 400;

export async function makePicture(request, previewFields, watcher, signal) {
  const response = await post(request, { ...previewFields, stream: true, stream_progress: true }, signal);
  for await (const event of events(response)) {
    if (event.error) throw new Error(event.error.message);
    if (event.type.endsWith(".progress")) {
      watcher.progress(event.step / event.total_steps, `Step ${event.step} of ${event.total_steps}`);
    } else if (event.type.endsWith(".partial_image")) {
      watcher.preview(decode(event));
    } else if (event.type.endsWith(".completed")) {
      const blob = decode(event);
      const { output_format: extension, seed, size, warnings } = event;
      return { blob, thumbnail: blob, extension, seed, size, warnings };
    }
  }
  throw new Error("The connection ended before the picture was finished.");
}

export async function makeVideo(request, previewFields, watcher, signal) {
  // A video outlives its connection, so even one that is cancelled at once must wait for its id to be deleted.
  const { id } = await (await post(request, previewFields)).json();
  const get = (suffix) => call(`videos/${id}${suffix}`, { signal, cache: "no-store" });
  const getThumbnail = async () => (await get("/content?variant=thumbnail")).blob();
  const discard = () => call(`videos/${id}`, { method: "DELETE", keepalive: true }).catch(console.warn);

  addEventListener("pagehide", discard);
  try {
    let previewStep = null;
    while (true) {
      const video = await (await get("")).json();
      if (video.status === "failed") throw new Error(video.error.message);
      if (video.status === "completed") {
        const blob = await (await get("/content")).blob();
        const { seed, size, warnings } = video;
        return { blob, thumbnail: await getThumbnail(), extension: "mp4", seed, size, warnings };
      }
      if (video.status === "in_progress") watcher.progress(video.progress / 100, `${video.progress}%`);
      if (video.preview_step !== previewStep) {
        previewStep = video.preview_step;
        watcher.preview(await getThumbnail());
      }
      await sleep(POLL_MILLISECONDS);
    }
  } finally {
    removeEventListener("pagehide", discard);
    discard();
  }
}

function decode({ b64_json, output_format }) {
  const text = atob(b64_json);
  const bytes = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
  return new Blob([bytes], { type: `image/${output_format}` });
}
