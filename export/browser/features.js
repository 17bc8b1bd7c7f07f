// Converts a new entity's text and attributes to the inputs `terms` and `values` of an export.
// It must agree with `prepare_raw_input` in tfkge/features/preprocessing.py.
import { NO_ID } from "./constants.js";

const MAX_NGRAM_LENGTH = 4;
const AFFIX_LENGTH = 4;
const HASH_MASK = 0x7fffffff;
const HASH_MULTIPLIER = 16777619;
const MAX_VALUE = 1e37;
const DENSE_KIND_ORDER = [["number", "date"], ["location"], ["vector"]];
// Thai and Lao, Myanmar, Khmer, kana, Han and Hangul, in which each character is a word.
const UNSPACED_CHARACTER = /[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff\uac00-\ud7af\u{20000}-\u{3ffff}]/gu;

// `schema` lists the columns as { name, kind, width }. `cells` has a value, or undefined, for each:
// a string for a name or a text, an array of strings for categories, and else an array of numbers.
export function prepareFeatures(schema, cells) {
  const terms = schema.flatMap((column, index) => hashCell(column, cells[index]));
  const denseColumns = DENSE_KIND_ORDER.flatMap((kinds) =>
    [...schema.entries()].filter(([, { kind }]) => kinds.includes(kind)),
  );
  const numbers = denseColumns.flatMap(([index, { width }]) => cells[index] ?? Array(width).fill(0));
  const flags = denseColumns.map(([index]) => Number(cells[index] !== undefined));
  return { terms, values: [...numbers.map((value) => Math.max(-MAX_VALUE, Math.min(value, MAX_VALUE))), ...flags] };
}

function hashCell({ name, kind, width }, cell) {
  if (kind === "category" || kind === "categories") {
    return padTerms((cell ?? []).map((value) => hashString(`${name}=${value}`)), width);
  }
  if (kind !== "name" && kind !== "text") return [];
  const words = splitWords(cell ?? "").slice(0, width);
  const hashes = words.map(hashString);
  const ngrams = hashes.flatMap((_, start) =>
    Array.from({ length: MAX_NGRAM_LENGTH }, (_, last) =>
      start + last < hashes.length ? combineHashes(hashes.slice(start, start + last + 1)) : NO_ID,
    ),
  );
  const paddedNgrams = padTerms(ngrams, MAX_NGRAM_LENGTH * width);
  if (kind === "text") return paddedNgrams;
  const affixes = words.flatMap((word) => [[...word].slice(0, AFFIX_LENGTH), [...word].slice(-AFFIX_LENGTH)]);
  const affixHashes = affixes.map((characters) => hashString(characters.join("")));
  return [words.length ? combineHashes(hashes) : NO_ID, ...paddedNgrams, ...padTerms(affixHashes, 2 * width)];
}

// Returns lower-case words. One of over 3 characters loses a final s.
function splitWords(text) {
  const spaced = text.normalize("NFKC").toLowerCase().replace(UNSPACED_CHARACTER, " $& ");
  return (spaced.match(/[\p{L}\p{M}\p{N}]+/gu) ?? []).map((word) => word.replace(/(?<=.{3})s$/u, ""));
}

// Returns the low 31 bits of the CRC-32 of `text` in UTF-8.
export function hashString(text) {
  let crc = ~0;
  for (const byte of new TextEncoder().encode(text)) {
    crc ^= byte;
    for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (0xedb88320 & -(crc & 1));
  }
  return ~crc & HASH_MASK;
}

function combineHashes(hashes) {
  return hashes.reduce((prefix, hash) => (Math.imul(prefix, HASH_MULTIPLIER) + hash) & HASH_MASK, 0);
}

function padTerms(terms, length) {
  return Array.from({ length }, (_, index) => terms[index] ?? NO_ID);
}
