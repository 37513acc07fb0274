// Saves a file that the page has put together.

/** A file is held in memory until it is whole. */
export const MAX_FILE_BYTES = 256 * 1024 * 1024;

/** @type {(name: string, type: string, parts: Blob[]) => void} */
export function download(name, type, parts) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(parts, { type }));
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
