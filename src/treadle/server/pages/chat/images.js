// Turns a file into an image that can be stored and sent.

import {create} from "./dom.js";

// A photograph is sent again with every message, so it is scaled down to about what models take.
const MAX_SIDE = 2048;
const MAX_UNCHANGED_BYTES = 2 << 20;
const UNCHANGED_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];

/** Rejects if the browser cannot read the file as an image. */
export async function readImage(file) {
  const bitmap = await createImageBitmap(file);
  const isUnchanged = UNCHANGED_TYPES.includes(file.type) && file.size <= MAX_UNCHANGED_BYTES;
  const url = isUnchanged ? await asDataUrl(file) : asSmallJpeg(bitmap);
  return {name: file.name || "image", url, width: bitmap.width, height: bitmap.height};
}

function asDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), {onload: () => resolve(reader.result), onerror: reject});
    reader.readAsDataURL(file);
  });
}

function asSmallJpeg(bitmap) {
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map(side => Math.max(1, Math.round(side * scale)));
  const canvas = create("canvas", {width, height});
  const context = Object.assign(canvas.getContext("2d"), {fillStyle: "white", imageSmoothingQuality: "high"});
  // What is transparent would turn black.
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.92);
}
