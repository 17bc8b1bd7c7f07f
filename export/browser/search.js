// Fuzzy entity search. It ignores diacritics, case and apostrophes, and tolerates one or two typos.
const TRANSLITERATIONS = { ß: "ss", æ: "ae", œ: "oe", ø: "o", ł: "l", đ: "d", ð: "d", þ: "th", ı: "i" };
const TRANSLITERATED_LETTERS = new RegExp(`[${Object.keys(TRANSLITERATIONS).join("")}]`, "g");
const ABBREVIATIONS = [["st", "saint"], ["mt", "mount"], ["ft", "fort"]];
const SYNONYMS = new Map(ABBREVIATIONS.flatMap((pair) => [pair, pair.toReversed()]));
const QUALIFIER = / \([^()]*\)$/; // as in "London (Canada)"
const MAX_MATCHES_WITH_FUZZY_SEARCH = 50;

// A match is ranked by its cost minus log2 of the entity's degree, so "domestic dog" precedes a sense
// of "dog" that has under a quarter of its facts. No degree lifts a partial match above whole words.
const PARTIAL = 100;
const COSTS = {
  name: 0,
  normalizedName: 1,
  lastWords: 2,
  firstWords: 4,
  prefix: PARTIAL,
  words: PARTIAL + 2,
  wordPrefix: PARTIAL + 4,
  substring: PARTIAL + 8,
  label: PARTIAL + 12,
  fuzzyName: PARTIAL - 3,
  fuzzyWord: PARTIAL + 4,
  edit: 5, // added for each one
  pathPart: 6, // added for a part of a name such as "Europe/London", whose degree is no guide
};

export class EntitySearch {
  #vocabulary;
  #priors;
  #names; // normalized on first use, as are the labels
  #labels;

  constructor({ entities, facts }) {
    this.#vocabulary = entities;
    const priors = (this.#priors = entities.names.map((_, id) => Math.log2(1 + (facts?.getDegree(id) ?? 0))));
    this.idsByDegree = [...priors.keys()].sort((a, b) => priors[b] - priors[a]);
  }

  // Returns { ids, note }: every match, the likeliest first, and a note if none is spelt like `text`.
  findMatches(text) {
    const input = text.trim();
    if (!input) return { ids: this.idsByDegree };
    const { names, labels } = this.#vocabulary;
    this.#names ??= names.map((name) => normalizeText(name.replace(QUALIFIER, "")));
    this.#labels ??= labels.map((label, id) => normalizeText(label === names[id] ? label : `${label} ${names[id]}`));

    const query = normalizeText(input);
    const variants = new Set([query, query.replace(/\S+/g, (word) => SYNONYMS.get(word) ?? word)]);
    const costs = new Map();
    const addMatches = (getCost) => {
      for (const id of this.idsByDegree) {
        const cost = getCost(id) - this.#priors[id];
        if (cost < (costs.get(id) ?? Infinity)) costs.set(id, cost);
      }
    };
    // A label that differs from the name is an identifier, which selects one entity.
    addMatches((id) => (labels[id] === input && names[id] !== input ? -Infinity : Infinity));
    if (!query.trim()) addMatches((id) => (names[id].includes(input) ? COSTS.name : Infinity)); // only punctuation
    else for (const variant of variants) addMatches((id) => this.#computeLiteralCost(id, variant, input));
    const literalCount = costs.size;
    // A number with another digit is another entity, not a near spelling.
    if (query.trim().length > 3 && !/\d/.test(query) && literalCount <= MAX_MATCHES_WITH_FUZZY_SEARCH) {
      addMatches((id) => this.#computeFuzzyCost(id, query.trim()));
    }
    const ids = [...costs.keys()].sort((a, b) => costs.get(a) - costs.get(b));
    return { ids, note: !literalCount && (ids.length ? "No such name. Did you mean:" : "No entity has a name like that.") };
  }

  // `query` has a space at each end, as the names do.
  #computeLiteralCost(id, query, input) {
    const name = this.#names[id];
    if (!name.includes(query.trim())) {
      if (this.#labels[id] === query) return COSTS.name;
      return this.#labels[id].includes(query.trimEnd()) ? COSTS.label : Infinity;
    }
    if (name === query) return this.#vocabulary.names[id].toLowerCase() === input.toLowerCase() ? COSTS.name : COSTS.normalizedName;
    const pathCost = this.#getPathCost(id);
    if (!pathCost && name.endsWith(query) && !name.endsWith(` of${query}`)) return COSTS.lastWords;
    if (!pathCost && name.startsWith(query)) return COSTS.firstWords;
    if (name.startsWith(query.trimEnd())) return pathCost + COSTS.prefix;
    if (name.includes(query)) return pathCost + COSTS.words;
    return pathCost + (name.includes(query.trimEnd()) ? COSTS.wordPrefix : COSTS.substring);
  }

  #computeFuzzyCost(id, query) {
    const maxDistance = query.length < 6 ? 1 : 2;
    const computeCost = (text) => {
      const distance = computeEditDistance(query, text, maxDistance);
      return distance <= maxDistance ? COSTS.edit * distance : Infinity;
    };
    const name = this.#names[id].trim();
    const wordCost = Math.min(...name.split(" ").map(computeCost)) + this.#getPathCost(id);
    return Math.min(COSTS.fuzzyName + computeCost(name), COSTS.fuzzyWord + wordCost);
  }

  #getPathCost(id) {
    return this.#vocabulary.names[id].includes("/") ? COSTS.pathPart : 0;
  }
}

// Returns lower-case words without diacritics, with a space before and after each.
export function normalizeText(text) {
  const letters = text
    .normalize("NFKD")
    .toLowerCase()
    .replace(/[\p{M}'`‘’ʻʼ]/gu, "")
    .replace(TRANSLITERATED_LETTERS, (letter) => TRANSLITERATIONS[letter]);
  return ` ${letters} `.replace(/[^\p{L}\p{N}]+/gu, " ");
}

// Counts insertions, deletions, substitutions and transpositions. Exact only up to `maxDistance`.
function computeEditDistance(a, b, maxDistance) {
  if (Math.abs(a.length - b.length) > maxDistance) return maxDistance + 1;
  let prefixLength = 0;
  while (prefixLength < a.length && a[prefixLength] === b[prefixLength]) prefixLength++;
  if (prefixLength === a.length || prefixLength === b.length) return Math.abs(a.length - b.length);
  if (maxDistance === 0) return 1;
  const compareSuffixes = (i, j) =>
    computeEditDistance(a.slice(prefixLength + i), b.slice(prefixLength + j), maxDistance - 1);
  const isTransposed = a[prefixLength] === b[prefixLength + 1] && a[prefixLength + 1] === b[prefixLength];
  const skipLength = isTransposed ? 2 : 1;
  return 1 + Math.min(compareSuffixes(1, 0), compareSuffixes(0, 1), compareSuffixes(skipLength, skipLength));
}
