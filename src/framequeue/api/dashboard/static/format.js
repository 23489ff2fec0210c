// Numbers, times and addresses as people read them.

export const count = (number) => number.toLocaleString("en", { maximumFractionDigits: Math.abs(number) < 100 ? 1 : 0 });

export const percent = (share) => `${(100 * share).toFixed(1)}%`;

export const rate = (perSecond) =>
  perSecond && perSecond < 1 ? `${count(60 * perSecond)}/min` : `${count(perSecond)}/s`;

export function duration(seconds) {
  if (seconds < 1) return `${count(1000 * seconds)} ms`;
  if (seconds < 90) return `${seconds < 10 ? count(seconds) : Math.round(seconds)} s`;
  const minutes = Math.round(seconds / 60);
  return minutes < 90 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/** A moment within a video. */
export function timestamp(seconds) {
  const tenths = Math.round(10 * seconds);
  return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
}

export const span = ({ start, end }) => `${timestamp(start)}–${timestamp(end)}`;

/** On the reader's clock, with the day unless it is today. */
export function clock(moment) {
  const date = new Date(moment);
  const today = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], today ? { timeStyle: "medium" } : { dateStyle: "medium", timeStyle: "short" });
}

/** A file by its path, and a web address without what may be its password or signature. */
export function address(uri) {
  try {
    if (uri.startsWith("file://")) return decodeURIComponent(uri.slice("file://".length));
    if (/^https?:/i.test(uri)) return new URL(uri).origin + new URL(uri).pathname;
  } catch {
    return uri.split("?")[0];
  }
  return /^(stored|upload):/.test(uri) ? "an uploaded file" : uri;
}

export const fileName = (path) => path.replace(/\/$/, "").split("/").pop();
