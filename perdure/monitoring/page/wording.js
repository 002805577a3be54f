// Numbers, times and sizes as text. A no-break space keeps each with its unit.

const sum = (numbers) => Object.values(numbers).reduce((total, number) => total + number, 0);
const count = (number) => number.toLocaleString("en");
const plural = (number, noun) => `${count(number)}\u00a0${noun}${number === 1 ? "" : "s"}`;
const percent = (share) => `${100 * share}%`;
const moment = (time) => new Date(1000 * time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
const shellWord = (text) => (/^[\w./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

// A logged value, which is null if it was NaN or infinite. A count, such as of tokens, keeps all its digits.
function figure(value) {
  if (value === null) return "not finite";
  const size = Math.abs(value);
  if (size >= 1e15 || (size > 0 && size < 1e-4)) return Number(value.toPrecision(6)).toExponential();
  return value.toLocaleString("en", size >= 1e5 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 6 });
}

function duration(seconds) {
  if (seconds < 1) return `${Math.round(1000 * seconds)}\u00a0ms`;
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 1 : 0)}\u00a0s`;
  const [size, unit, part, smaller] =
    seconds < 3600 ? [60, "min", 1, "s"] : seconds < 86400 ? [3600, "h", 60, "min"] : [86400, "d", 3600, "h"];
  return [Math.floor(seconds / size), unit, Math.floor((seconds % size) / part), smaller].join("\u00a0");
}

function bytes(size) {
  const [unit, factor] = size >= 1e9 ? ["GB", 1e9] : size >= 1e6 ? ["MB", 1e6] : ["kB", 1e3];
  return `${(size / factor).toFixed(1)}\u00a0${unit}`;
}
