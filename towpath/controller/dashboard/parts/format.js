// Numbers, times and names, as text.

const collator = new Intl.Collator("en", { numeric: true });

export const byName = (members) =>
  Object.entries(members).sort(([a], [b]) => collator.compare(a, b));

export const sum = (numbers) => numbers.reduce((total, number) => total + (number ?? 0), 0);

export const count = (number) => Math.round(number).toLocaleString("en");

export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const rate = (perSecond) =>
  perSecond === null ? "–" : perSecond < 10 ? `${+perSecond.toFixed(1)}` : count(perSecond);

/** Always in GiB, so that sizes can be compared at a glance. */
export const size = (bytes) => `${+(bytes / 2 ** 30).toFixed(bytes < 2 ** 30 ? 2 : 1)} GiB`;

/** Two decimals, or two digits where it is less than a hundredth. */
export const money = (amount) =>
  amount.toFixed(amount ? Math.max(2, 1 - Math.floor(Math.log10(amount))) : 2);

export const exactly = (time) => `${time.toFixed(2)} s`;

export function duration(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

const TIME = new Intl.DateTimeFormat([], { timeStyle: "medium" });
const DATE_AND_TIME = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "short" });

/** Takes seconds since 1970. The date is left out for a time of today. */
export function moment(seconds) {
  const time = new Date(seconds * 1000);
  return (time.toDateString() === new Date().toDateString() ? TIME : DATE_AND_TIME).format(time);
}

// These are control sequences, commands to the terminal such as links, and short escapes.
const TERMINAL_CODE = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*\x07?|[ -/]*[0-~])/g;

/** A replica's output, without the codes that only a terminal would understand. */
export const plain = (output) => output.replace(TERMINAL_CODE, "");

/** The first few names, and how many others there are. */
export function some(names, most = 5) {
  const rest = names.length > most ? ` and ${count(names.length - most)} more` : "";
  return names.slice(0, most).join(", ") + rest;
}
