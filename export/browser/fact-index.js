// An adjacency index (CSR) of an export's facts. It orders search results and selects queries.
import { HEADS, TAILS } from "./constants.js";

export class FactIndex {
  #triples;
  #offsets; // entity `id` owns the range from `offsets[id]` to `offsets[id + 1]` of `indices`
  #indices; // the indices in `triples` of every head and tail, grouped by entity

  // `triples` is a flat array of head, relation and tail ids.
  constructor(triples, entityCount) {
    this.size = triples.length / 3;
    const indices = Int32Array.from({ length: 2 * this.size }, (_, i) => 3 * (i >> 1) + 2 * (i & 1));
    this.#triples = triples;
    this.#offsets = new Int32Array(entityCount + 1);
    for (const index of indices) this.#offsets[triples[index] + 1]++;
    for (let id = 0; id < entityCount; id++) this.#offsets[id + 1] += this.#offsets[id];
    const cursors = this.#offsets.slice();
    this.#indices = new Int32Array(indices.length);
    for (const index of indices) this.#indices[cursors[triples[index]]++] = index;
  }

  getDegree(entity) {
    return this.#offsets[entity + 1] - this.#offsets[entity];
  }

  // Returns each fact of `entity` as { relation, direction, entity }, with the entity at its other end.
  getEdges(entity) {
    const triples = this.#triples;
    return Array.from(this.#indices.subarray(this.#offsets[entity], this.#offsets[entity + 1]), (index) =>
      index % 3 === 0
        ? { relation: triples[index + 1], direction: TAILS, entity: triples[index + 2] }
        : { relation: triples[index - 1], direction: HEADS, entity: triples[index - 2] },
    );
  }

  // Returns the entities that have an edge with this relation and direction.
  getSourceEntities({ relation, direction }) {
    const entities = new Set();
    for (let index = 0; index < this.#triples.length; index += 3) {
      if (this.#triples[index + 1] === relation) entities.add(this.#triples[index + 2 * direction]);
    }
    return [...entities];
  }
}
