// Runs a tfkge export with LiteRT.js.
// The signature `suggest` ranks the answers, with probabilities and explanations.
import { getGlobalLiteRtPromise, loadAndCompile, loadLiteRt, Tensor } from "@litertjs/core";
import { readArchive } from "./archive.js";
import { NO_ID, TAILS } from "./constants.js";
import { FactIndex } from "./fact-index.js";
import { parseCells } from "./feature-form.js";
import { prepareFeatures } from "./features.js";
import { Vocabulary } from "./vocabulary.js";

export function startRuntime() {
  return getGlobalLiteRtPromise() ?? loadLiteRt("node_modules/@litertjs/core/wasm/");
}

// The caller prefixes each error message with the file name.
export async function openModel(bytes) {
  const archive = await readArchive(bytes);
  await startRuntime().catch(() => {
    throw new Error("cannot run, because LiteRT did not download");
  });
  let compiled;
  try {
    compiled = await loadAndCompile(bytes, { accelerator: "wasm" });
    const model = new Model(compiled, archive);
    await model.rankAnswers({ entity: 0, relation: 0, direction: TAILS }).next();
    return model;
  } catch (error) {
    compiled?.delete();
    throw new Error(`does not run in this browser (${error.message})`);
  }
}

class Model {
  #compiled;
  #pageSize;
  isOpen = true;

  constructor(compiled, { manifest, entities, relations, descriptions, features, facts }) {
    this.#compiled = compiled;
    this.assumption = manifest.calibration?.assumption; // undefined if the model is not calibrated
    this.entities = new Vocabulary(entities);
    this.relations = new Vocabulary(relations);
    this.descriptions = descriptions; // undefined unless the export has facts and entity features
    this.features = features; // { schema, categories }, if the export ranks by entity features
    this.facts = facts && new FactIndex(facts, this.entities.size);

    const { suggest } = compiled.signatures;
    const getInputLength = (name) => suggest?.getInputDetails().find((input) => input.name === name).shape[0];
    this.isFormat1 = !suggest;
    this.#pageSize = getInputLength("ranks");
    this.maxNewFacts = getInputLength("new_facts") ?? 0;
    this.hasReasons = Boolean(suggest?.getOutputDetails().some(({ name }) => name === "because"));
  }

  // Returns one page of { id, score, probability, reasons, featureReasons, conflict }, from rank
  // `offset` and without known answers. The entity NO_ID is a new one, which `newEntity` describes as
  // `NewEntityForm.value` does. In reasons its id is `entities.size`.
  async suggest({ entity, relation, direction, newEntity }, offset = 0) {
    const rows = new Int32Array(3 * this.maxNewFacts).fill(NO_ID);
    rows.set(newEntity?.facts.flatMap((fact) => [fact.relation, fact.direction, fact.entity]) ?? []);
    const schema = newEntity && this.features?.schema;
    const outputs = await this.#runSignature(schema ? "suggest_from_features" : "suggest", {
      ...(schema && prepareFeatures(schema, parseCells(schema, newEntity))),
      entities: [entity],
      relations: [relation],
      directions: [direction],
      new_facts: rows,
      include_known: [0],
      ranks: Array.from({ length: this.#pageSize }, (_, rank) => offset + rank),
    });
    return outputs.ids[0]
      .map((id, row) => ({
        id,
        score: outputs.scores[0][row],
        probability: outputs.probabilities?.[0][row],
        reasons: outputs.because?.[row]
          .map((facts, path) => ({
            facts: facts.filter(([head]) => head !== NO_ID),
            confidence: outputs.confidences[row][path],
            cases: outputs.cases[row][path],
            // Format 2 has single paths, and none of these outputs.
            pathCount: outputs.path_counts?.[row][path] ?? 1,
            setSize: outputs.set_sizes?.[row][path],
            isTruncated: outputs.truncated?.[row][path] > 0,
          }))
          .filter(({ confidence }) => confidence > 0),
        featureReasons: outputs.feature_reasons?.[row].filter(([kind]) => kind !== NO_ID) ?? [],
        conflict: outputs.conflicts?.[row][0] >= 0 ? outputs.conflicts[row] : undefined,
      }))
      .filter(({ id }) => id !== NO_ID);
  }

  // Yields every answer that is not known, the best first. `suggest` ends at rank 199, and the others
  // follow in the embedding's order, with ids alone. A new entity has no others.
  async *rankAnswers(query) {
    const skipped = new Set(this.getKnownAnswers(query));
    for (let offset = 0; !this.isFormat1; offset += this.#pageSize) {
      const results = await this.suggest(query, offset);
      for (const { id } of results) skipped.add(id);
      yield* results;
      if (results.length < this.#pageSize) break;
    }
    if (query.entity === NO_ID) return;
    // LiteRT.js needs fixed shapes, and in format 1 only `score_all` has them.
    const inputs = { entities: [query.entity], relations: [query.relation], directions: [query.direction] };
    const { scores: [scores], probabilities } = await this.#runSignature("score_all", inputs);
    for (const id of [...scores.keys()].filter((id) => !skipped.has(id)).sort((a, b) => scores[b] - scores[a])) {
      yield this.isFormat1 ? { id, score: scores[id], probability: probabilities?.[0][id] } : { id };
    }
  }

  // Returns the ids that the recorded facts, or a new entity's, give for a query, by falling degree.
  getKnownAnswers({ entity, relation, direction, newEntity }) {
    const getDegree = (id) => this.facts?.getDegree(id) ?? 0;
    const ids = (newEntity?.facts ?? this.facts?.getEdges(entity) ?? [])
      .filter((edge) => edge.relation === relation && edge.direction === direction)
      .map((edge) => edge.entity);
    return [...new Set(ids)].sort((a, b) => getDegree(b) - getDegree(a));
  }

  close() {
    this.isOpen = false;
    this.#compiled.delete();
  }

  // Takes flat values by name, and returns nested arrays by name.
  async #runSignature(name, values) {
    const signature = this.#compiled.signatures[name];
    const inputs = signature
      .getInputDetails()
      .map(({ name, shape, dtype }) => new Tensor((dtype === "int32" ? Int32Array : Float32Array).from(values[name]), [...shape]));
    let outputs = [];
    try {
      outputs = await signature.run(inputs);
      return Object.fromEntries(
        signature
          .getOutputDetails()
          .map(({ name, shape }, index) => [name, reshapeArray(outputs[index].toTypedArray(), shape)]),
      );
    } finally {
      for (const tensor of [...inputs, ...outputs]) tensor.delete();
    }
  }
}

function reshapeArray(values, [length, ...innerShape]) {
  if (!innerShape.length) return Array.from(values);
  const stride = values.length / length;
  return Array.from({ length }, (_, i) => reshapeArray(values.subarray(i * stride, (i + 1) * stride), innerShape));
}
